//! The values of `tokenizer.ggml.pre`, and how each splits text into words.
//!
//! The names, expressions and flags are constants of the GGUF format, as llama.cpp reads it. Where
//! it only approximates a publisher's expression, the one here gives llama.cpp's words.

use self::Step::{Expression, PowersOfTwo, Thousands, ThousandsInAscii, TrailingSpaces};
use crate::error::{Result, excerpt, fail};
use crate::gguf::Metadata;

pub const KEY: &str = "tokenizer.ggml.pre";

/// One pass, which cuts each word of the pass before it.
///
/// All but the first stand for expressions that would take quadratic time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// Each match is a word, and so is the text between two matches.
    Expression(&'a str),
    /// Cuts after each group of three digits, counted from the right of a number.
    Thousands,
    /// Cuts before each whole group of three ASCII digits, counted from the right.
    ThousandsInAscii,
    /// Cuts a word of spaces into 512s, and the rest into falling powers of two.
    PowersOfTwo,
    /// Cuts off the white space at the end, as `\s+$` does.
    TrailingSpaces,
}

#[derive(Debug)]
pub struct PreTokenizer {
    pub names: &'static [&'static str],
    pub steps: &'static [Step<'static>],
    /// Words start as characters, with `▁` for a space, and not as bytes.
    pub is_character_level: bool,
    /// A word that is a token is taken whole, even if no merges lead to it.
    pub ignores_merges: bool,
    /// The default for `tokenizer.ggml.add_bos_token`.
    pub adds_bos: bool,
}

impl PreTokenizer {
    const fn new(names: &'static [&'static str], steps: &'static [Step<'static>]) -> Self {
        Self { names, steps, is_character_level: false, ignores_merges: false, adds_bos: false }
    }

    const fn character_level(names: &'static [&'static str]) -> Self {
        Self { is_character_level: true, ..Self::new(names, &[]) }
    }

    const fn ignore_merges(self) -> Self {
        Self { ignores_merges: true, ..self }
    }

    const fn add_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    /// The one that a BPE model uses.
    pub fn of_model(metadata: &Metadata) -> Result<&'static Self> {
        let architecture = metadata.get::<&str>("general.architecture")?.unwrap_or_default();
        let name = match metadata.get::<&str>(KEY)?.unwrap_or_default() {
            _ if metadata.get("tokenizer.ggml.model")? == Some(GEMMA4) => GEMMA4,
            "" => "default",
            // llama.cpp labels Granite `refact`, but its tokenizer.json does not isolate digits.
            "refact" if architecture.starts_with("granite") => "gpt-2",
            name => name,
        };
        match TABLE.iter().find(|entry| entry.is(name)) {
            Some(entry) => Ok(entry),
            None => fail!(
                Unsupported,
                "the pre-tokenizer {} ({KEY}) is not supported: a newer nibmul may know it",
                excerpt(format_args!("{name:?}"))
            ),
        }
    }

    pub fn is(&self, name: &str) -> bool {
        self.names.contains(&name)
    }
}

// Names with a quirk that is handled where it applies.
pub const GEMMA4: &str = "gemma4";
pub const FLINT: &str = "flint";
pub const NEMOTRON_EMBED: &str = "nemotron-3.5-embed";

/// Joins alternatives into one expression. The pieces of each are in brackets.
macro_rules! any_of {
    ([$($first:expr),+] $(, [$($piece:expr),+])* $(,)?) => {
        Expression(concat!($($first,)+ $("|", $($piece,)+)*))
    };
}

/// Names pieces of expressions. They are macros because `concat!` takes no constants.
macro_rules! pieces {
    ($($(#[$comment:meta])* $name:ident = $text:expr;)+) => {
        $($(#[$comment])* macro_rules! $name { () => { $text }; })+
    };
}

pieces! {
    contraction = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
    /// The one space or symbol that may come before a word's letters.
    lead = r"[^\r\n\p{L}\p{N}]?";
    symbols = r" ?[^\s\p{L}\p{N}]+";
    /// Before a word, a run of spaces leaves its last one to that word.
    spaces = r"\s+(?!\S)|\s+";
    lines_and_spaces = concat!(r"\s*[\r\n]+|", spaces!());
    /// A letter outside ASCII counts as both upper and lower case, as it does in llama.cpp.
    upper = r"[\p{L}\p{M}--a-z]";
    lower = r"[\p{L}\p{M}--A-Z]";
    /// The two alternatives that cut a word where its case rises.
    ends_lower = concat!(lead!(), upper!(), "*", lower!(), "+");
    starts_upper = concat!(lead!(), upper!(), "+", lower!(), "*");
    /// What llama.cpp makes of those two where they are spelled with `\p{Lu}` and `\p{Ll}`.
    any_case = concat!(lead!(), r"[\p{L}\p{M}]+", contraction!(), "?");
    deepseek_words = concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##,
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
    );
    han = concat!(
        r"[\u3400-\u4DBF\u4E00-\u9FFF\uF900-\uFAFF\u{20000}-\u{2A6DF}\u{2A700}-\u{2EBEF}",
        r"\u{2F800}-\u{2FA1F}]"
    );
    han_and_kana = "[\u{4E00}-\u{9FA5}\u{3040}-\u{309F}\u{30A0}-\u{30FF}]+";
}

pub const DIGIT: Step = Expression(r"\p{N}");
pub const NUMBER: Step = Expression(r"\p{N}+");
const THREE_DIGITS: Step = Expression(r"\p{N}{1,3}");
const THREE_ASCII_DIGITS: Step = Expression("[0-9][0-9][0-9]");
const LINE_BREAK: Step = Expression(r"[\r\n]");
const HAN_AND_KANA: Step = Expression(han_and_kana!());
const BLOOM: Step = Expression(r" ?[^(\s|.,!?…。，、।۔،)]+");

pub const GPT2: Step =
    any_of!([r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+"], [symbols!()], [spaces!()]);

/// GPT-4's expression, with the given letters and digits.
macro_rules! gpt4 {
    ($letters:literal, $digits:literal) => {
        any_of!(
            [contraction!()],
            [lead!(), $letters],
            [$digits],
            [symbols!(), r"[\r\n]*"],
            [lines_and_spaces!()]
        )
    };
}
pub const LLAMA3: Step = gpt4!(r"\p{L}+", r"\p{N}{1,3}");
pub const QWEN2: Step = gpt4!(r"\p{L}+", r"\p{N}");
pub const QWEN35: Step = any_of!(
    [contraction!()],
    [lead!(), r"[\p{L}\p{M}]+"],
    [r"\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"],
    [lines_and_spaces!()]
);

/// GPT-4o's expression, with the given alternatives for letters and digits.
macro_rules! gpt4o {
    ($($alternative:tt),+) => {
        any_of!($($alternative,)+ [symbols!(), r"[\r\n/]*"], [lines_and_spaces!()])
    };
}
const GPT4O: Step = gpt4o!(
    [ends_lower!(), contraction!(), "?"],
    [starts_upper!(), contraction!(), "?"],
    [r"\p{N}{1,3}"]
);
const TEKKEN: Step = gpt4o!([ends_lower!()], [starts_upper!()], [r"\p{N}"]);

const DEEPSEEK_V3: Step = any_of!([deepseek_words!(), r"[\r\n]*"], [lines_and_spaces!()]);
/// llama.cpp never matches white space with a range, here or in DeepSeek's punctuation.
const DEEPSEEK_CJK: Step = Expression(r"[\u0800-\u9FA5\uAC00-\uD7FF--\s]+");
const DEEPSEEK_PUNCTUATION: Step =
    Expression(r"\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3001\u3002]+");
const DEEPSEEK_CASED_LETTERS: Step = Expression(concat!(
    r"\s?[",
    r"A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293",
    r"\u0295-\u02AF\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C",
    r"\u038E-\u03A1\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5",
    r"\u13A0-\u13F5\u13F8-\u13FD\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77",
    r"\u1D79-\u1D9A\u1E00-\u1F15\u1F18-\u1F1D\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59",
    r"\u1F5B\u1F5D\u1F5F-\u1F7D\u1F80-\u1FB4\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC",
    r"\u1FD0-\u1FD3\u1FD6-\u1FDB\u1FE0-\u1FEC\u1FF2-\u1FF4\u1FF6-\u1FFC\u2102\u2107",
    r"\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128\u212A-\u212D\u212F-\u2134\u2139",
    r"\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B\u2C7E-\u2CE4\u2CEB-\u2CEE",
    r"\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787\uA78B-\uA78E",
    r"\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A\u{10400}-\u{1044F}",
    r"\u{104B0}-\u{104D3}\u{104D8}-\u{104FB}\u{10C80}-\u{10CB2}\u{10CC0}-\u{10CF2}",
    r"\u{118A0}-\u{118DF}\u{1E900}-\u{1E943}",
    "]+"
));
const AFMOE_ASIAN_SCRIPTS: Step = Expression(concat!(
    "[",
    r"\u4E00-\u9FFF\u3400-\u4DBF\u8C48-\uFAFF\u3040-\u309F\u30A0-\u30FF\uFF65-\uFF9F",
    r"\u2F00-\u2FDF\u0E40-\u0E7F\u0E80-\u0EFF\u1780-\u17FF\u1000-\u109F\uAA60-\uAA7F",
    r"\uA9E0-\uA9FF\uAC00-\uD7AF\u1100-\u11FF",
    "]+"
));

/// Of two entries that split alike, the converter takes the first, and its first name.
#[rustfmt::skip]
pub static TABLE: &[PreTokenizer] = &[
    PreTokenizer::new(
        &["gpt-2", "a.x-4.0", "exaone4", "gigachat", "granite-docling", "jais", "jina-de",
          "jina-es", "jina-v1-en", "jina-v2-code", "jina-v2-de", "jina-v2-es", "mellum",
          "modern-bert", "mpt", "olmo", "phi-2", "roberta-bpe", "trillion"],
        &[GPT2],
    ),
    PreTokenizer::new(
        &["smollm", "codeshell", "command-r", "exaone", "mellum2", "minerva-7b", "refact",
          "starcoder"],
        &[DIGIT, GPT2],
    ),
    PreTokenizer::new(
        &["default"],
        &[Expression(r"[\p{P}$+<=>^~|]+"), GPT2, NUMBER, THREE_ASCII_DIGITS],
    ),
    PreTokenizer::new(&["falcon"], &[Expression(r"[\p{P}$+<=>^~|`]+"), GPT2, THREE_ASCII_DIGITS]),
    PreTokenizer::new(&["chameleon"], &[
        Expression("<sentinel:[0-9]+>"),
        Expression("IMGIMG[A-I]{1,4}Z"),
        Expression(r"[\t\n]|    |  "),
        Expression(r"[\p{P}!-/:-@\[-`{-~]"),
        DIGIT,
        GPT2,
    ]).add_bos(),

    // GPT-4's expression and its relatives.
    PreTokenizer::new(
        &["llama-bpe", "falcon-h1", "falcon3", "jina-v5-nano", "lfm2", "llama-v3", "llama3",
          "midm-2.0"],
        &[LLAMA3],
    ).ignore_merges().add_bos(),
    PreTokenizer::new(&["dbrx", "chatglm-bpe", "smaug-bpe"], &[LLAMA3]),
    PreTokenizer::new(&["glm4", "glm5"], &[LLAMA3]).ignore_merges(),
    PreTokenizer::new(&["jais-2"], &[LLAMA3, PowersOfTwo]),
    PreTokenizer::new(
        &["qwen2", "bailingmoe", "bailingmoe2", "deepseek-r1-qwen", "domyn-edge", "f2llmv2",
          "grok-2", "hunyuan", "kormo", "llada-moe", "megrez", "solar-open", "stablelm2"],
        &[QWEN2],
    ),
    PreTokenizer::new(&["qwen35"], &[QWEN35]),
    PreTokenizer::new(&["laguna"], &[Expression(r"[^\n]+|[\n]+"), QWEN2]),
    PreTokenizer::new(&["minicpm5"], &[THREE_DIGITS, gpt4!(r"\p{L}+", r"\p{N}+")]).ignore_merges(),
    PreTokenizer::new(&["k2-horizon"], &[gpt4!(r"(?:\p{L}|\p{M}|\u200C|\u200D)+", r"\p{N}{1,3}")]),
    PreTokenizer::new(&["seed-coder"], &[any_of!(
        [contraction!()], [lead!(), r"\p{L}+"], [r"\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+"],
        [lines_and_spaces!()],
    )]),
    PreTokenizer::new(&["ufakzeka"], &[any_of!(
        [lead!(), r"\p{L}+"], [r"\p{N}"], [symbols!(), r"[\r\n]*"], [lines_and_spaces!()],
    )]),
    PreTokenizer::new(&["exaone-moe"], &[any_of!(
        [contraction!()], [lead!(), r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"], [r"\p{N}"],
        [symbols!(), r"[\r\n/]?"], [r"\s*[\r\n]"], [spaces!()],
    )]),
    PreTokenizer::new(&["kimi-k2"], &[any_of!(
        [han!(), "+"], [lead!(), r"[\p{L}--", han!(), "]+", contraction!(), "?"], [r"\p{N}{1,3}"],
        [symbols!(), r"[\r\n]*"], [lines_and_spaces!()],
    )]),

    // GPT-4o's expression and its relatives.
    PreTokenizer::new(&["gpt-4o", "kanana2", "llama4", "minimax-m2", "talkie"], &[GPT4O]),
    PreTokenizer::new(&["inkling2", "granite-embed-multi-97m"], &[GPT4O]).ignore_merges(),
    PreTokenizer::new(&["tekken", "pixtral"], &[TEKKEN]).ignore_merges().add_bos(),
    PreTokenizer::new(&[NEMOTRON_EMBED], &[TEKKEN]).ignore_merges().add_bos(),
    PreTokenizer::new(
        &["tekken-num3"],
        &[gpt4o!([ends_lower!()], [starts_upper!()], [r"\p{N}+"]), Thousands],
    ).ignore_merges().add_bos(),
    PreTokenizer::new(
        &["tiny_aya", "cohere2moe"],
        &[Thousands, gpt4o!([any_case!()], [r"\p{N}{1,3}"])],
    ),
    PreTokenizer::new(&["youtu"], &[
        any_of!(
            [r"[\uAC00-\uD7A3\u3131-\u318E]+"], [r"[！…“”‘’—：；，\u3001-\u303F\uFE30-\uFE4F]+"],
            [r"[\u3105-\u312F]+"], [han_and_kana!()],
        ),
        gpt4o!([any_case!()], [r"\p{N}"]),
    ]).ignore_merges(),
    PreTokenizer::new(&[FLINT], &[
        THREE_DIGITS,
        HAN_AND_KANA,
        any_of!([any_case!()], [r" ?[\p{P}\p{S}]+[\r\n]*"], [lines_and_spaces!()]),
    ]),

    // DeepSeek's expressions and their relatives.
    PreTokenizer::new(&["deepseek-llm"], &[
        LINE_BREAK, DEEPSEEK_CASED_LETTERS, DEEPSEEK_PUNCTUATION, TrailingSpaces,
        DEEPSEEK_CJK, NUMBER,
    ]),
    PreTokenizer::new(
        &["deepseek-coder"],
        &[LINE_BREAK, Expression(r"\s?\p{L}+"), Expression(r"\s?\p{P}+"), DEEPSEEK_CJK, DIGIT],
    ),
    PreTokenizer::new(
        &["deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"],
        &[THREE_DIGITS, HAN_AND_KANA, DEEPSEEK_V3],
    ),
    PreTokenizer::new(
        &["spark2_5"],
        &[THREE_DIGITS, HAN_AND_KANA, any_of!([deepseek_words!()], [r"[\r\n]"], [spaces!()]), DIGIT],
    ),
    PreTokenizer::new(&["afmoe"], &[Thousands, AFMOE_ASIAN_SCRIPTS, DEEPSEEK_V3]),

    PreTokenizer::new(&["bloom", "gpt3-finnish", "poro-chat"], &[BLOOM]),
    PreTokenizer::new(&["viking"], &[BLOOM, DIGIT]),

    // SuperBPE, whose tokens may span several words.
    PreTokenizer::new(&["superbpe"], &[NUMBER, ThousandsInAscii]),
    PreTokenizer::new(
        &["zonos3"],
        &[Expression(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)")],
    ),

    PreTokenizer::character_level(&[GEMMA4, "granite-embed-multi-311m"]).add_bos(),
    PreTokenizer::character_level(&["sarvam-moe", "domyn-small"]),
];
