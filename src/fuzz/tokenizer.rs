//! The tokenizer and the chat template. The input is a text, a template and a vocabulary's GGUF,
//! with a `SEPARATOR` between them, so that the first two can change in length.

use std::path::Path;

use super::{encode, save};
use crate::generate::Vocabulary;
use crate::gguf::{Gguf, Metadata, Strings, Value};
use crate::text::Thinking;
use crate::{Message, Result};

const SEPARATOR: u8 = 0xFF;

pub fn run(input: &[u8], folder: &Path) -> Result<()> {
    let mut parts = input.splitn(3, |&byte| byte == SEPARATOR);
    let [text, template, file] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let mut metadata = Gguf::open(&save(folder, "vocabulary", file))?.metadata;
    metadata.set("tokenizer.chat_template", &*String::from_utf8_lossy(template));
    let vocabulary = Vocabulary::new(&mut metadata)?;
    let tokens = vocabulary.tokenizer.encode(text)?;
    vocabulary.check_ids(&tokens).expect("every id is in the vocabulary");
    let messages = [Message::system("s"), Message::user(vocabulary.tokenizer.decode(&tokens))];
    vocabulary.chat_prompt(&messages, Some(Thinking::On)).map(drop)
}

/// Eight tokens, for the pre-tokenizer `pre` or else for SentencePiece.
pub(super) fn metadata(pre: Option<&str>) -> Metadata {
    let mut metadata = Metadata::default();
    let mut set = |key: &str, value: Value| metadata.set(format!("tokenizer.ggml.{key}"), value);
    set("eos_token_id", 1u32.into());
    if let Some(pre) = pre {
        set("model", "gpt2".into());
        set("pre", pre.into());
        set("tokens", Strings::from_iter(["<s>", "</s>", "a", "b", "Ġ", "ab", "Ġab", "1"]).into());
        set("token_type", [4, 3, 1, 1, 1, 1, 1, 1][..].into());
        set("merges", Strings::from_iter(["a b", "Ġ ab"]).into());
    } else {
        set("model", "llama".into());
        let tokens = ["<s>", "</s>", "a", "b", "▁", "ab", "<0x0A>", "<unk>"];
        set("tokens", Strings::from_iter(tokens).into());
        set("token_type", [3, 3, 1, 1, 1, 1, 6, 2][..].into());
        set("scores", [0.0, 0.0, -1.0, -2.0, -3.0, 1.0, 0.0, 0.0][..].into());
    }
    metadata
}

pub fn seeds() -> Vec<Vec<u8>> {
    let text = "ab ab<s>It's 1234  \r\n\te\u{301} 日本語 ▁🦙</s>";
    let templates = [
        (None, "{% for m in messages[1:] %}{{ m.role ~ m['content']|trim * 2 }}{% endfor %}"),
        (
            Some("gpt-2"),
            "{% set n = namespace(x=[]) %}{% set n.x = n.x + [1.5] %}{{ n.x|tojson(indent=2) }}",
        ),
        (
            Some("smollm"),
            "{% macro f(x) %}{{ x.split('a')|join(',')|indent(2) }}{% endmacro %}{{ f('bab') }}",
        ),
        (
            Some("qwen2"),
            "{{ '%5s'|format(1) ~ 'a{:3}'.format(2).replace('a', 'b')[::-1] ~ 7 // 2 % 3 ** 2 }}",
        ),
        (
            Some("qwen35"),
            "{{ range(1, 9, 2)|batch(2)|map('first')|select('odd')|sort|slice(2)|list }}",
        ),
        (Some("tekken-num3"), "{{ messages|length }}"),
        (Some("gemma4"), "{{ bos_token }}"),
        (
            Some("llama3"),
            "{% if tools is none %}{{ strftime_now('%Y') ~ {'a': 2.5|round(1)}.items()|list }}{% endif %}",
        ),
    ];
    let input = |(pre, template): (_, &str)| {
        [text.as_bytes(), template.as_bytes(), &encode(&metadata(pre), &[], 0)].join(&SEPARATOR)
    };
    templates.map(input).into()
}
