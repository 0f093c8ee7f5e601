//! Which tokens start a text and end a turn, from the metadata and from their spellings.
//!
//! Many files name too few of them, so the spellings that llama.cpp goes by count too.

use super::vocabulary::Vocabulary;
use crate::error::{Result, fail};
use crate::gguf::{Metadata, Numbers, Value};

/// Ollama lists further end tokens under this key.
pub const END_LIST: &str = "tokenizer.ggml.eos_token_ids";

/// Each `tokenizer.ggml.ROLE_token_id` that names an end token, other than `eos`.
const END_ROLES: [&str; 5] = ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
/// The roles that nothing here uses. GGUF has both spellings of "separator".
const UNUSED_ROLES: [&str; 6] = ["unknown", "padding", "seperator", "separator", "cls", "mask"];
/// The roles that filling in the middle needs, each with its older name.
const FIM_ROLES: [[&str; 2]; 3] =
    [["fim_pre", "prefix"], ["fim_suf", "suffix"], ["fim_mid", "middle"]];

/// Spellings that end a turn, whether or not the metadata names them.
#[rustfmt::skip]
const END_SPELLINGS: [&str; 24] = [
    "</s>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|call|>",
    "<|calls|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>", "<|eot_id|>",
    "<|eot|>", "<|flush|>", "<|ifm|im_end|>", "<|im_end|>", "<|return|>", "<|tool_response>",
    "<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "[e~[", "_<EOT>",
];
/// Flint has no end token of its own, and starts the next turn instead.
const FLINT_ENDS: [&str; 2] = ["<|user|>", "<|observation|>"];

/// The markers of fill-in-the-middle (FIM), for a file that has no key for their role.
#[rustfmt::skip]
const FIM_SPELLINGS: [(&str, &[&str]); 6] = [
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>", "<|plamo:file_separator|>"]),
    ("fim_pre", &["<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>",
                  "▁<PRE>", "<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>"]),
    ("fim_suf", &["<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>",
                  "▁<SUF>", "<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"]),
    ("fim_mid", &["<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>",
                  "▁<MID>", "<|code_middle|>", "<|middle|>", "<|plamo:fim_middle|>"]),
];

fn key_of(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}

/// Whether `key` names the token of a role that is known here.
pub fn is_role_key(key: &str) -> bool {
    let roles = ["bos", "eos"].iter().chain(&END_ROLES).chain(&UNUSED_ROLES);
    roles.chain(FIM_ROLES.as_flattened()).any(|role| key == key_of(role))
}

/// The spellings that have a role in one model.
pub struct Spellings {
    ends: Vec<&'static str>,
    markers: Vec<&'static str>,
}

impl Spellings {
    pub fn new(metadata: &Metadata, is_flint: bool) -> Self {
        let (mut ends, mut markers) = (END_SPELLINGS.to_vec(), Vec::new());
        if is_flint {
            ends.extend(FLINT_ENDS);
        }
        for (role, spellings) in FIM_SPELLINGS {
            if metadata.value(&key_of(role)).is_none() {
                if END_ROLES.contains(&role) { &mut ends } else { &mut markers }.extend(spellings);
            }
        }
        Self { ends, markers }
    }

    /// Whether a token is a control token, even if its file types it as text.
    pub fn is_control(&self, spelling: &[u8]) -> bool {
        // Qwen and Gemma have `</s>` as an ordinary token, since it is an HTML tag.
        spelling != b"</s>"
            && matches!(spelling.last(), Some(b'>' | b']' | b'['))
            && self.ends.iter().chain(&self.markers).any(|known| known.as_bytes() == spelling)
    }
}

/// The tokens that ask for the middle of a text.
#[derive(Clone, Copy, Debug)]
pub struct Fim {
    pub prefix: u32,
    pub suffix: u32,
    pub middle: u32,
    /// These come before a repository's name and before each file's.
    pub repository: Option<u32>,
    pub file: Option<u32>,
}

#[derive(Debug)]
pub struct Roles {
    pub fim: Option<Fim>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// In order, with none twice.
    pub ends: Vec<u32>,
}

impl Roles {
    /// `defaults` are BOS and EOS where the metadata names none.
    pub fn new(
        metadata: &Metadata,
        vocabulary: &Vocabulary,
        spellings: &Spellings,
        defaults: [Option<u32>; 2],
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut named = |role| named_token(metadata, vocabulary.len(), role, warnings);
        let (bos, eos) = (named("bos")?.or(defaults[0]), named("eos")?.or(defaults[1]));
        let mut ends = Vec::from_iter(eos);
        let mut ids = Vec::new();
        for &role in END_ROLES.iter().chain(&UNUSED_ROLES).chain(FIM_ROLES.as_flattened()) {
            ids.extend(named(role)?.map(|id| (role, id)));
        }
        ends.extend(ids.iter().filter(|(role, _)| END_ROLES.contains(role)).map(|(_, id)| id));
        ends.extend(listed_ends(metadata, vocabulary.len())?);

        ends.extend(spellings.ends.iter().filter_map(|text| vocabulary.special(text)));
        if has_channels(vocabulary) {
            ends.retain(|&id| vocabulary.piece(id) != b"<|end|>");
        }
        ends.sort_unstable();
        ends.dedup();
        Ok(Self { bos, eos, ends, fim: find_fim(vocabulary, &ids) })
    }
}

/// Goes by the roles that the metadata has `named`, and then by spellings.
fn find_fim(vocabulary: &Vocabulary, named: &[(&str, u32)]) -> Option<Fim> {
    let find = |roles: &[&str]| {
        let (_, spellings) = FIM_SPELLINGS.iter().find(|(role, _)| *role == roles[0])?;
        let id = named.iter().find(|(role, _)| roles.contains(role)).map(|&(_, id)| id);
        id.or_else(|| spellings.iter().find_map(|text| vocabulary.special(text)))
    };
    let [prefix, suffix, middle] = FIM_ROLES.map(|roles| find(&roles));
    let (repository, file) = (find(&["fim_rep"]), find(&["fim_sep"]));
    Some(Fim { prefix: prefix?, suffix: suffix?, middle: middle?, repository, file })
}

/// In the Harmony format and in Solar's, `<|end|>` ends one message of several in a turn.
fn has_channels(vocabulary: &Vocabulary) -> bool {
    [["<|return|>", "<|call|>"], ["<|flush|>", "<|calls|>"]]
        .iter()
        .any(|pair| pair.iter().all(|text| vocabulary.special(text).is_some()))
}

/// Shows the tokens between a turn's messages, without which raw output could not be taken apart.
pub fn show_channels(vocabulary: &mut Vocabulary) {
    for text in ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"] {
        if let Some(id) = vocabulary.special(text).filter(|_| has_channels(vocabulary)) {
            vocabulary.show(id);
        }
    }
}

/// The token that the metadata gives a role, among `count` tokens.
fn named_token(
    metadata: &Metadata,
    count: usize,
    role: &str,
    warnings: &mut Vec<String>,
) -> Result<Option<u32>> {
    let key = key_of(role);
    let id = match metadata.value(&key) {
        Some(Value::Number(number)) => number.integer(),
        _ => None,
    };
    // If the key is there, `get` gives the error for a value of the wrong type.
    let Some(id) = id else { return metadata.get(&key) };
    if (0..count as i128).contains(&id) {
        return Ok(Some(id as u32));
    }
    let problem = format!("the model's {key} is {id}, out of range for its {count} tokens");
    // Converters write -1 for "none", which becomes the largest u32.
    let means_none = id == -1 || id == i128::from(u32::MAX);
    if !means_none && matches!(role, "bos" | "eos") {
        fail!(InvalidModel, "{problem}");
    }
    warnings.push(format!("{problem}, so it is ignored"));
    Ok(None)
}

fn listed_ends(metadata: &Metadata, count: usize) -> Result<Vec<u32>> {
    // Real files list two or three, and each generated token is looked up among them.
    const MOST: usize = 256;
    let Some(list) = metadata.get::<&Numbers>(END_LIST)? else { return Ok(Vec::new()) };
    if list.iter().len() > MOST {
        fail!(InvalidModel, "the model's {END_LIST} has over {MOST} entries");
    }
    let ids = list.iter().filter_map(|id| u32::try_from(id.integer()?).ok());
    Ok(ids.filter(|&id| (id as usize) < count).collect())
}
