//! The tokenizer that a GGUF file describes.
//!
//! Special tokens are cut out first. What lies between them is split into words, and each word's
//! smallest parts are merged, best pair first, into tokens.

mod byte_level;
mod merge;
mod sentencepiece;
mod special;
mod split;
#[cfg(test)]
mod tests;
mod vocabulary;

use self::byte_level::ByteLevel;
use self::merge::Merger;
use self::sentencepiece::SentencePiece;
use self::special::SpecialTokens;
use self::vocabulary::Vocabulary;
pub use self::vocabulary::{Kind, MAX_TOKENS};
use crate::error::{Result, fail};
use crate::gguf::Metadata;

/// Spellings that end a turn, whether or not the metadata names them.
const END_SPELLINGS: [&str; 10] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "</s>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
];

#[derive(Debug)]
enum Model {
    ByteLevel(ByteLevel),
    SentencePiece(SentencePiece),
}

#[derive(Debug)]
pub struct Tokenizer {
    vocabulary: Vocabulary,
    special: SpecialTokens,
    model: Model,
    bos: Option<u32>,
    eos: Option<u32>,
    adds_bos: bool,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    /// Takes the tokens, their types and their merges or scores out of `metadata`.
    pub fn new(metadata: &mut Metadata) -> Result<Self> {
        let (vocabulary, model) = match metadata.require("tokenizer.ggml.model")? {
            "gpt2" => {
                let vocabulary = Vocabulary::new(metadata, byte_level::unescape)?;
                let model = ByteLevel::new(metadata, &vocabulary)?;
                (vocabulary, Model::ByteLevel(model))
            }
            "llama" => {
                let vocabulary = Vocabulary::new(metadata, sentencepiece::unescape)?;
                let model = SentencePiece::new(metadata, &vocabulary)?;
                (vocabulary, Model::SentencePiece(model))
            }
            other => fail!(
                Unsupported,
                "the tokenizer {other:?} (tokenizer.ggml.model) is not supported: only gpt2 \
                 (byte-level BPE) and llama (SentencePiece) are"
            ),
        };
        let named = |name| vocabulary.named_token(metadata, name);
        // Unused here, but an id out of range shows that the file is damaged.
        for name in ["unknown", "padding", "seperator"] {
            named(name)?;
        }
        let (default_bos, default_eos, adds_bos) = match &model {
            Model::ByteLevel(model) => (None, None, model.adds_bos_by_default()),
            Model::SentencePiece(_) => (vocabulary.id(b"<s>"), vocabulary.id(b"</s>"), true),
        };
        let (bos, eos) = (named("bos")?.or(default_bos), named("eos")?.or(default_eos));
        let adds_bos = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos);

        // An ordinary token with such a spelling is just text, as `</s>` is in HTML.
        let spelled = END_SPELLINGS.iter().filter_map(|text| vocabulary.id(text.as_bytes()));
        let spelled = spelled.filter(|&id| vocabulary.kind(id).is_special());
        let declared = [eos, named("eot")?, named("eom")?].into_iter().flatten();
        let mut end_tokens: Vec<_> = declared.chain(spelled).collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let special = SpecialTokens::new(&vocabulary);
        Ok(Self { vocabulary, special, model, bos, eos, adds_bos, end_tokens })
    }

    /// The most memory that [`Self::new`] and its result ever take beyond `metadata`'s own.
    pub fn peak_bytes(metadata: &Metadata) -> usize {
        const SMALL_TABLES: usize = 128 << 10;
        let tokens = vocabulary::array_len(metadata, vocabulary::TOKENS);
        let merges = vocabulary::array_len(metadata, byte_level::MERGES);
        Vocabulary::table_bytes(tokens)
            + SpecialTokens::table_bytes(tokens)
            + ByteLevel::table_bytes(tokens, merges).max(SentencePiece::table_bytes(tokens))
            + SMALL_TABLES
    }

    pub fn vocabulary_len(&self) -> usize {
        self.vocabulary.len()
    }

    /// The tokens of `text`, with special tokens parsed and no BOS added.
    ///
    /// Besides the result, this takes at most 64 bytes for each byte of the longest word.
    pub fn encode(&self, text: &[u8]) -> Result<Vec<u32>> {
        self.encode_with(text, true)
    }

    /// The same, but special tokens are plain text unless `parses_special`.
    pub fn encode_with(&self, text: &[u8], parses_special: bool) -> Result<Vec<u32>> {
        if text.len() > merge::MAX_WORD_BYTES {
            fail!(InvalidInput, "the text is over {} GiB: split it", merge::MAX_WORD_BYTES >> 30);
        }
        let (mut tokens, mut merger, mut rest) = (Vec::new(), Merger::default(), text);
        let mut steps = special::steps_for(text);
        while !rest.is_empty() {
            let (plain, special, after) = match parses_special {
                true => self.special.split_once(&self.vocabulary, rest, &mut steps)?,
                false => (rest, None, &[][..]),
            };
            match &self.model {
                Model::ByteLevel(model) => {
                    model.encode(&self.vocabulary, plain, &mut merger, &mut tokens)?;
                }
                Model::SentencePiece(model) => {
                    model.encode(&self.vocabulary, plain, &mut merger, &mut tokens);
                }
            }
            tokens.extend(special);
            rest = after;
        }
        Ok(tokens)
    }

    /// The text of `tokens`, with the special ones spelled out.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&id| self.piece(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The one token that stands for `text`.
    pub fn id(&self, text: &str) -> Option<u32> {
        self.vocabulary.id(text.as_bytes())
    }

    /// The token that the model expects before a prompt, if any.
    pub fn bos_to_add(&self) -> Option<u32> {
        self.bos.filter(|_| self.adds_bos)
    }

    /// The bytes that `id` stands for. An id past the vocabulary, which a padded output head can
    /// give, has none.
    pub fn piece(&self, id: u32) -> &[u8] {
        if (id as usize) < self.vocabulary.len() { self.vocabulary.piece(id) } else { &[] }
    }

    /// Whether `id` is markup or padding that users are not shown.
    pub fn is_control(&self, id: u32) -> bool {
        id as usize >= self.vocabulary.len()
            || matches!(self.vocabulary.kind(id), Kind::Control | Kind::Unknown | Kind::Unused)
    }

    /// Whether `id` ends the model's turn.
    pub fn is_end(&self, id: u32) -> bool {
        self.end_tokens.contains(&id)
    }

    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The spellings of BOS and EOS, which chat templates use.
    pub fn bos_and_eos_text(&self) -> [String; 2] {
        [self.bos, self.eos].map(|id| self.decode(id.as_slice()))
    }
}
