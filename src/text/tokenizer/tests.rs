use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::Tokenizer;
use super::expression::Expression;
use super::fast_path::Pattern;
use super::split::Splitter;
use super::table::{self, Step, TABLE};
use crate::gguf::{Metadata, Strings, Value};

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// GPT-2's spelling of `bytes`.
fn spell(bytes: &[u8]) -> String {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    let moved = |byte| char::from_u32(0x100 + (0..byte).filter(|b| !printable(b)).count() as u32);
    bytes.iter().map(|&b| if printable(&b) { b.into() } else { moved(b).unwrap() }).collect()
}

fn metadata(model: &str, tokens: &[(String, i32)]) -> Metadata {
    let mut metadata = Metadata::default();
    let types: Vec<_> = tokens.iter().map(|token| token.1).collect();
    metadata.set("tokenizer.ggml.model", model);
    metadata.set("tokenizer.ggml.tokens", Strings::from_iter(tokens.iter().map(|token| &token.0)));
    metadata.set("tokenizer.ggml.token_type", &types[..]);
    metadata
}

/// The 256 bytes in order, then `added`, then what `merges` make.
fn byte_level(pre: &str, merges: &[(&str, &str)], added: &[(&str, i32)]) -> Metadata {
    let mut tokens: Vec<_> = (0..=255).map(|byte| (spell(&[byte]), NORMAL)).collect();
    tokens.extend(added.iter().map(|&(text, kind)| (text.to_owned(), kind)));
    let merges = merges.iter().map(|(left, right)| [left, right].map(|x| spell(x.as_bytes())));
    tokens.extend(merges.clone().map(|pair| (pair.concat(), NORMAL)));
    let mut metadata = metadata("gpt2", &tokens);
    metadata.set("tokenizer.ggml.pre", pre);
    metadata.set("tokenizer.ggml.merges", Strings::from_iter(merges.map(|pair| pair.join(" "))));
    metadata
}

/// `<unk>`, `<s>`, `</s>`, the 256 fallbacks, then `scored`.
fn sentencepiece(scored: &[(&str, f32)]) -> Metadata {
    let special = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL)];
    let mut tokens = special.map(|(text, kind)| (text.to_owned(), kind)).to_vec();
    tokens.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), BYTE)));
    let mut scores = vec![0.0; tokens.len()];
    tokens.extend(scored.iter().map(|(text, _)| (text.to_string(), NORMAL)));
    scores.extend(scored.iter().map(|token| token.1));
    let mut metadata = metadata("llama", &tokens);
    metadata.set("tokenizer.ggml.scores", &scores[..]);
    metadata
}

fn load(mut metadata: Metadata) -> Tokenizer {
    Tokenizer::new(&mut metadata).unwrap()
}

fn with(mut metadata: Metadata, key: &str, value: impl Into<Value>) -> Metadata {
    metadata.set(format!("tokenizer.ggml.{key}"), value);
    metadata
}

/// The pieces of `text`, with bars between them.
fn pieces(tokenizer: &Tokenizer, text: &str) -> String {
    let tokens = tokenizer.encode(text.as_bytes()).unwrap();
    let pieces = tokens.iter().map(|&id| String::from_utf8_lossy(tokenizer.piece(id)));
    pieces.collect::<Vec<_>>().join("|")
}

/// Recorded from `pre_tokenize_str` of `tokenizers` 0.23, given each publisher's expression.
#[test]
fn words_match_the_published_expressions() {
    use Pattern::*;
    let recorded: &[(&[Pattern], &str)] = &[
        (&[Gpt2, StarCoder], "It|'s| IT|'|S| we|'|Re| '|ll|'|x| a|'|ſb"),
        (&[Qwen2, Qwen35, Llama3], "It|'s| IT|'S| we|'Re| '|ll|'x| a|'ſ|b"),
        (&[Gpt2], "a| | 1| 12345| ½²|x|\n|\n|7"),
        (&[StarCoder], "a|  |1| |1|2|3|4|5| |½|²|x|\n\n|7"),
        (&[Qwen2, Qwen35], "a| | |1| |1|2|3|4|5| |½|²|x|\n\n|7"),
        (&[Llama3], "a| | |1| |123|45| |½²|x|\n\n|7"),
        (&[Gpt2, StarCoder], "x|  \t| y| |\u{a0}|z|\u{3000}|\u{3000}|w|   "),
        (&[Qwen2, Qwen35, Llama3], "x|  \t| y| |\u{a0}z|\u{3000}|\u{3000}w|   "),
        (&[Gpt2, StarCoder], "a| \n \r\n | b|;|\n|\n|}|\r\n|\n|c"),
        (&[Qwen2, Qwen35, Llama3], "a| \n \r\n| | b|;\n\n|}\r\n\n|c"),
        (&[Gpt2, StarCoder], " (|a|)| ...|\t|!|b| _|c| -|1"),
        (&[Qwen2, Qwen35, Llama3], " (|a|)| ...|\t|!b| _|c| -|1"),
        (
            &[Gpt2, StarCoder],
            "cafe|\u{301}|s| !\u{301}| \u{301}| \u{928}\u{92e}\u{938}|\u{94d}|\u{924}|\u{947}",
        ),
        (
            &[Qwen2, Llama3],
            "cafe|\u{301}s| !\u{301}| \u{301}| \u{928}\u{92e}\u{938}|\u{94d}\u{924}|\u{947}",
        ),
        (&[Qwen35], "cafe\u{301}s| !|\u{301}| \u{301}| \u{928}\u{92e}\u{938}\u{94d}\u{924}\u{947}"),
        (&[Gpt2], "我爱| 🦙🦙| Ⅷ|\u{1d}\u{200b}"),
        (&[StarCoder, Qwen2, Qwen35, Llama3], "我爱| 🦙🦙| |Ⅷ|\u{1d}\u{200b}"),
    ];
    for (patterns, expected) in recorded {
        let text = expected.replace('|', "");
        for pattern in *patterns {
            let words: Vec<_> = pattern.words(&text).collect();
            assert_eq!(words.join("|"), *expected, "{pattern:?}");
        }
    }
}

fn steps_of(name: &str) -> &'static [Step<'static>] {
    TABLE.iter().find(|entry| entry.is(name)).unwrap().steps
}

fn words(splitter: &Splitter, text: &str) -> Vec<String> {
    let mut words = Vec::new();
    splitter.split(text, &mut |word| words.push(word.to_owned()));
    words
}

#[test]
fn the_fast_paths_agree_with_their_expressions() {
    use table::{DIGIT, GPT2, LLAMA3, QWEN2, QWEN35};
    for steps in [&[GPT2][..], &[DIGIT, GPT2], &[QWEN2], &[QWEN35], &[LLAMA3]] {
        assert_eq!(Splitter::peak_bytes(steps), 0, "{steps:?} has no fast path");
        let compile = |step: &Step| match step {
            Step::Expression(source) => Expression::new(source),
            _ => unreachable!(),
        };
        let expressions: Vec<_> = steps.iter().map(compile).collect();
        for text in awkward_texts() {
            let mut expected = vec![text.clone()];
            for expression in &expressions {
                for part in std::mem::take(&mut expected) {
                    expression.split(&part, &mut |word| expected.push(word.to_owned()));
                }
            }
            assert_eq!(words(&Splitter::new(steps), &text), expected, "{steps:?}");
        }
    }
}

#[test]
fn each_family_splits_by_its_own_rules() {
    for (name, expected) in [
        ("default", "It|'|s| |123|45| |..|a"),
        ("falcon", "a| |123|45|`|b"),
        ("tekken", "camel|Case| HTTPServer|'s| |1|2|;\n/|жЖ"),
        ("gpt-4o", "camel|Case| HTTPServer's| |123|4"),
        ("tekken-num3", "a| |1|234|567| |123"),
        ("tiny_aya", "a| |12|345|camelCase"),
        ("superbpe", "one two |1|234|567| three"),
        ("zonos3", "one two|  | three| ...\n|123|4"),
        ("deepseek-v3", "a|.b|中文の|c|123|4"),
        ("deepseek-llm", "a| b|  |\n|1234|中文| !"),
        ("kimi-k2", "中文|it's| |中"),
        ("exaone-moe", "one two three|,| four"),
        ("bloom", "one| two|, (|a"),
        ("jais-2", "a|    |  | | b| \n|    |  "),
    ] {
        let words = words(&Splitter::new(steps_of(name)), &expected.replace('|', ""));
        assert_eq!(words.join("|"), expected, "{name}");
    }
}

#[test]
fn no_name_is_in_the_table_twice() {
    let mut seen = std::collections::BTreeSet::new();
    for name in TABLE.iter().flat_map(|entry| entry.names) {
        assert!(seen.insert(name), "{name}");
    }
}

/// One pass over these texts takes seconds without optimization, and a pass for each word hours.
#[test]
fn no_pre_tokenizer_takes_quadratic_time() {
    let start = Instant::now();
    for entry in TABLE {
        let splitter = Splitter::new(entry.steps);
        for unit in [" ", "A", "1", " \n"] {
            let (text, mut bytes) = (unit.repeat(50_000) + "x", 0);
            splitter.split(&text, &mut |word| bytes += word.len());
            assert_eq!(bytes, text.len(), "{}", entry.names[0]);
        }
    }
    assert!(start.elapsed() < Duration::from_secs(300));
}

#[test]
fn a_run_too_long_for_a_backtracking_engine_is_split() {
    let words = words(&Splitter::new(steps_of("tekken")), &(" ".repeat(1 << 20) + "a"));
    assert!(words.iter().map(String::len).eq([(1 << 20) - 1, 2]));
}

#[test]
fn expressions_are_counted_in_the_budget() {
    let peak = |pre| Tokenizer::peak_bytes(&byte_level(pre, &[], &[]));
    assert_eq!(peak("tekken") - peak("qwen2"), Expression::COMPILER_BYTES + Expression::BYTES);
    let longest = |pre| {
        load(byte_level(pre, &[], &[])).longest_word(b"one two 3", super::Specials::ALL).unwrap()
    };
    assert_eq!([longest("qwen2"), longest("superbpe")], [4, 8]);
}

#[test]
fn a_missing_pre_tokenizer_is_the_default_one_with_a_warning() {
    let mut metadata = byte_level("default", &[("'", "s")], &[]);
    assert!(load(metadata.clone()).warnings().is_empty());
    metadata.remove(table::KEY);
    let tokenizer = load(metadata);
    assert_eq!(pieces(&tokenizer, "a's"), "a|'|s");
    assert!(matches!(tokenizer.warnings(), [only] if only.contains("lacks tokenizer.ggml.pre")));
}

#[test]
fn gemma_4_merges_characters_in_the_listed_order() {
    let texts = ["▁", "a", "b", "é", "\n", "ab", "▁a", "b▁", "éé", "\n\n\n", "a\n"];
    let metadata = with(sentencepiece(&texts.map(|text| (text, 0.0))), "model", "gemma4");
    let merges = Strings::from_iter(["b ▁", "a b", "▁ a", "é é", "a \n"]);
    let metadata = with(with(metadata, "merges", merges), "add_bos_token", false);
    let tokenizer = load(with(metadata, "bos_token_id", 1));
    assert_eq!(pieces(&tokenizer, "a ab▁ééé a\n\n\nab"), "a| a|b |éé|é| a|\n\n\n|ab");
    assert_eq!(tokenizer.encode("ß".as_bytes()).unwrap(), [3 + 0xC3, 3 + 0x9F]);
    assert_eq!(tokenizer.bos_to_add(), Some(1));
}

#[test]
fn a_marker_typed_as_text_is_a_control_token() {
    let added = ["<|im_end|>", "<｜end▁of▁sentence｜>", "<|fim_prefix|>", "</s>"];
    let tokenizer = load(byte_level("qwen2", &[], &added.map(|text| (text, NORMAL))));
    assert_eq!(tokenizer.encode(added[..3].concat().as_bytes()).unwrap(), [256, 257, 258]);
    assert_eq!(tokenizer.end_tokens(), [256, 257]);
    assert!(tokenizer.is_control(258) && !tokenizer.is_control(259));
    let scored = load(sentencepiece(&[("<｜end▁of▁sentence｜>", 0.0)]));
    assert_eq!(scored.end_tokens(), [2, 259]);
}

#[test]
fn the_markers_between_files_end_by_spelling_or_by_key() {
    let added = ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|fim_middle|>", "<x>"];
    let metadata = || byte_level("qwen2", &[], &added.map(|text| (text, CONTROL)));
    assert_eq!(load(metadata()).end_tokens(), [256, 257, 258]);
    for key in ["fim_pad_token_id", "fim_rep_token_id", "fim_sep_token_id"] {
        assert!(load(with(metadata(), key, 260)).is_end(260), "{key}");
    }
    assert!(load(with(metadata(), "eos_token_ids", &[260, -1][..])).is_end(260));
}

#[test]
fn the_end_of_a_harmony_message_does_not_end_the_turn() {
    let added = ["<|end|>", "<|return|>", "<|call|>"].map(|text| (text, CONTROL));
    assert_eq!(load(byte_level("qwen2", &[], &added)).end_tokens(), [257, 258]);
    assert_eq!(load(byte_level("qwen2", &[], &added[..1])).end_tokens(), [256]);
}

#[test]
fn an_id_that_means_none_or_is_not_needed_is_a_warning() {
    for (role, id) in [("padding", u32::MAX), ("bos", u32::MAX), ("eot", 256), ("mask", 256)] {
        let key = format!("{role}_token_id");
        let tokenizer = load(with(byte_level("llama3", &[], &[]), &key, id));
        assert!(matches!(tokenizer.warnings(), [only] if only.contains(&key)), "{key}");
        assert!(tokenizer.end_tokens().is_empty() && tokenizer.bos_to_add().is_none());
    }
}

#[test]
fn a_key_that_could_change_the_tokens_is_a_warning() {
    let warnings = |key, on: bool| load(with(byte_level("qwen2", &[], &[]), key, on)).warnings;
    assert!(warnings("clean_spaces", true).is_empty());
    assert!(warnings("normalizer.nfc", false).is_empty());
    assert!(warnings("normalizer.nfc", true)[0].contains("tokenizer.ggml.normalizer.nfc"));
    assert!(warnings("new\x1b[2J", false)[0].contains(r"tokenizer.ggml.new\u{1b}[2J"));

    let add = |metadata, index| with(metadata, &format!("key{index}"), true);
    let tokenizer = load((0..100).fold(byte_level("qwen2", &[], &[]), add));
    assert!(tokenizer.warnings()[8].contains("92 more") && tokenizer.warnings().len() == 9);
}

#[test]
fn granite_splits_as_its_own_tokenizer_does() {
    let mut metadata = byte_level("refact", &[(" ", " ")], &[]);
    assert_eq!(pieces(&load(metadata.clone()), "a  1"), "a|  |1");
    metadata.set("general.architecture", "granitemoe");
    assert_eq!(pieces(&load(metadata), "a  1"), "a| | |1");
}

/// The definition: merge the leftmost pair of the lowest rank, until none is left.
fn merge_naively(word: &str, merges: &[(&str, &str)]) -> String {
    let mut parts: Vec<_> = word.chars().map(String::from).collect();
    while let Some(place) = merges.iter().find_map(|(left, right)| {
        parts.windows(2).position(|pair| pair[0] == *left && pair[1] == *right)
    }) {
        let right = parts.remove(place + 1);
        parts[place] += &right;
    }
    parts.join("|")
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn merging_follows_the_definition(
        choices in vec(any::<(Index, Index, Index)>(), 0..16),
        word in "[ab]{0,60}",
    ) {
        let (mut known, mut merges) = (vec!["a".to_owned(), "b".to_owned()], Vec::new());
        for (left, right, rank) in choices {
            let pair = (left.get(&known).clone(), right.get(&known).clone());
            known.push(format!("{}{}", pair.0, pair.1));
            merges.insert(rank.index(merges.len() + 1), pair);
        }
        let merges: Vec<_> = merges.iter().map(|(left, right)| (&**left, &**right)).collect();
        let tokenizer = load(byte_level("gpt-2", &merges, &[]));
        prop_assert_eq!(pieces(&tokenizer, &word), merge_naively(&word, &merges));
    }

    #[test]
    fn any_bytes_round_trip(
        pre in "gpt-2|smollm|qwen2|qwen35|llama-bpe|superbpe|bloom|jais-2",
        fragments in vec(prop_oneof![
            vec(any::<u8>(), 0..4),
            "[ \n'a1é\u{301}]{0,4}|<s>|.".prop_map(String::into_bytes),
        ], 0..20),
    ) {
        let merges = [(" ", " "), (" ", "a"), ("\n", "\n")];
        let (tokenizer, text) = (load(byte_level(&pre, &merges, &[("<s>", CONTROL)])), fragments.concat());
        let tokens = tokenizer.encode(&text).unwrap();
        let pieces: Vec<_> = tokens.iter().map(|&id| tokenizer.piece(id)).collect();
        prop_assert_eq!(pieces.concat(), text);
    }
}

#[test]
fn only_some_families_take_a_whole_word_that_no_merge_makes() {
    let whole = |pre| pieces(&load(byte_level(pre, &[("a", "b")], &[("abc", NORMAL)])), "abc");
    assert_eq!(whole("llama-bpe"), "abc");
    assert_eq!(whole("glm4"), "abc");
    assert_eq!(whole("dbrx"), "ab|c");
}

#[test]
fn of_two_spellings_of_a_token_the_escaped_one_is_used() {
    let metadata = byte_level("command-r", &[], &[("я", NORMAL), (&spell("я".as_bytes()), NORMAL)]);
    let merge = "я".bytes().map(|byte| spell(&[byte])).collect::<Vec<_>>().join(" ");
    let tokenizer = load(with(metadata, "merges", Strings::from_iter([merge])));
    assert_eq!(tokenizer.encode("я".as_bytes()).unwrap(), [257]);
}

#[test]
fn the_longest_special_token_is_cut_out_first() {
    let added = [("<a>", CONTROL), ("<a>é>", USER_DEFINED), ("[P]", UNUSED), ("", CONTROL)];
    let tokenizer = load(byte_level("qwen2", &[("<", "<")], &added));
    assert_eq!(pieces(&tokenizer, "<<a><a>é><a>x<a[P]"), "<|<a>|<a>é>|<a>|x|<|a|[|P|]");
    assert_eq!([97, 256, 257, 258].map(|id| tokenizer.is_control(id)), [false, true, false, true]);
    let past_the_end = tokenizer.vocabulary_len() as u32;
    assert!(tokenizer.is_control(past_the_end) && tokenizer.piece(past_the_end).is_empty());
}

#[test]
fn a_byte_without_a_token_is_dropped_from_text_and_refused_elsewhere() {
    let mut types = [NORMAL; 257];
    (types[0x04], types[0xFF]) = (UNUSED, UNUSED);
    let tokenizer = load(with(byte_level("smollm", &[("!", "!")], &[]), "token_type", &types[..]));
    assert_eq!(pieces(&tokenizer, "!\x04!"), "!!");
    assert!(tokenizer.encode(b"a\xFF").unwrap_err().to_string().contains("byte 0xFF"));
}

#[test]
fn every_end_of_turn_token_ends() {
    let added = [("<|im_end|>", CONTROL), ("</s>", NORMAL), ("<x>", CONTROL), ("<y>", CONTROL)];
    let metadata = with(byte_level("qwen2", &[], &added), "eos_token_id", 259);
    let tokenizer = load(with(metadata, "eot_token_id", 258));
    assert_eq!(tokenizer.end_tokens(), [256, 258, 259]);
    assert!(tokenizer.is_end(256) && !tokenizer.is_end(257));
}

#[test]
fn bos_follows_the_metadata_and_then_the_family() {
    let family = |pre| with(byte_level(pre, &[], &[]), "bos_token_id", 7);
    assert_eq!(load(family("qwen2")).bos_to_add(), None);
    assert_eq!(load(family("llama-bpe")).bos_to_add(), Some(7));
    assert_eq!(load(sentencepiece(&[])).bos_to_add(), Some(1));
    assert_eq!(load(with(family("qwen2"), "add_bos_token", true)).bos_to_add(), Some(7));
    assert_eq!(load(with(family("llama-bpe"), "add_bos_token", false)).bos_to_add(), None);
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let scored = [("▁", -9.0), ("ab", -2.0), ("bc", 1.0), ("▁a", -3.0), ("▁▁", -1.0), ("cc", 2.0)];
    let tokenizer = load(sentencepiece(&scored));
    assert_eq!(pieces(&tokenizer, "abc ab bcc"), " a|bc| |ab| |b|cc");
    assert_eq!(pieces(&tokenizer, "a▁ a</s>a"), " a|  |a|</s>| a");
    assert_eq!(tokenizer.encode(b"\xC3\xA9\xFF").unwrap(), [259, 3 + 0xC3, 3 + 0xA9, 3 + 0xFF]);
    assert_eq!(pieces(&tokenizer, ""), "");

    let across_words = with(sentencepiece(&[("a▁", 0.0)]), "add_space_prefix", false);
    assert_eq!(pieces(&load(across_words), "a a"), "a |a");
}

#[test]
fn long_words_do_not_take_quadratic_time() {
    let merges = [("a", "a"), (" ", " "), ("aa", "aa"), ("  ", "  ")];
    let tokenizer = load(byte_level("qwen2", &merges, &[]));
    let start = Instant::now();
    for byte in *b"a " {
        assert_eq!(tokenizer.encode(&vec![byte; 100_000]).unwrap().len(), 25_000);
    }
    assert!(start.elapsed() < Duration::from_secs(30));
}

#[test]
fn special_tokens_that_nearly_match_everywhere_are_refused() {
    let token = "a".repeat(1000) + "b";
    let tokenizer = load(byte_level("qwen2", &[], &[(&token, CONTROL)]));
    assert_eq!(tokenizer.encode(token.repeat(5).as_bytes()).unwrap(), [256; 5]);
    let message = tokenizer.encode(&[b'a'; 5000]).unwrap_err().to_string();
    assert!(message.contains("take too long"), "{message}");
}

#[test]
fn damaged_or_unknown_tokenizers_are_named() {
    let good = || byte_level("qwen2", &[], &[]);
    let without = |key| {
        let mut metadata = good();
        metadata.remove(&format!("tokenizer.ggml.{key}"));
        metadata
    };
    for (mut metadata, cause) in [
        (with(good(), "model", "bert"), "tokenizer \"bert\""),
        (with(good(), "pre", "klingon"), "pre-tokenizer \"klingon\""),
        (with(good(), "eos_token_id", 256), "eos_token_id is 256, out of range"),
        (with(good(), "padding_token_id", "none"), "padding_token_id"),
        (with(good(), "tokens", Strings::default()), "0 tokens"),
        (with(good(), "token_type", &[NORMAL][..]), "has 1 entries"),
        (with(good(), "token_type", &[-1; 256][..]), "not valid for token 0"),
        (with(good(), "merges", Strings::from_iter(["ab"])), "not two tokens"),
        (with(sentencepiece(&[]), "scores", &[0.0][..]), "scores has 1 entries"),
        (metadata("gpt2", &[("a".repeat(1 << 16), NORMAL)]), "bytes long"),
        (without("merges"), "lacks tokenizer.ggml.merges"),
    ] {
        let message = Tokenizer::new(&mut metadata).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_large_arrays_leave_the_metadata() {
    let mut metadata = byte_level("qwen2", &[("a", "b")], &[]);
    Tokenizer::new(&mut metadata).unwrap();
    let keys: Vec<_> = metadata.iter().map(|(key, _)| key).collect();
    assert_eq!(keys, ["tokenizer.ggml.model", "tokenizer.ggml.pre"]);
}

/// Short seeded texts, made of what the expressions tell apart.
pub fn awkward_texts() -> impl Iterator<Item = String> {
    let characters = "     \n\n\r\t\u{a0}\u{3000}\u{85}\u{1d}''.,!_-/(<$`01279²٣aestAZSſéЖж我は가。🦙\u{301}\u{200c}";
    let mut fragments: Vec<_> = characters.split_inclusive(|_| true).collect();
    fragments.extend(["'s", "'RE", "'ll", "the", "\r\n", "    ", "1234", "IMGIMGABZ"]);
    let mut random = fastrand::Rng::with_seed(1);
    (0..400).map(move |len| (0..len % 24).map(|_| *random.choice(&fragments).unwrap()).collect())
}

#[test]
fn phi3_drops_white_space_after_most_special_tokens() {
    let added = [("<|user|>", CONTROL), ("<|endoftext|>", CONTROL)];
    for (name, expected) in
        [("Phi3", "<|user|>|a| |<|endoftext|>|\n"), ("Phi 4", "<|user|>|\n| |a| |<|endoftext|>|\n")]
    {
        let mut metadata = byte_level("qwen2", &[], &added);
        metadata.set("general.name", name);
        assert_eq!(pieces(&load(metadata), "<|user|>\n a <|endoftext|>\n"), expected);
    }
}

#[test]
fn harmonys_channels_are_shown_and_end_nothing() {
    let added = ["<|end|>", "<|channel|>", "<|call|>", "<|return|>"].map(|text| (text, CONTROL));
    let harmony = load(with(byte_level("gpt-4o", &[], &added), "eot_token_id", 256u32));
    assert_eq!(harmony.end_tokens(), [258, 259]);
    assert!(!harmony.is_control(256) && !harmony.is_control(257));
    let phi = load(byte_level("gpt-4o", &[], &added[..2]));
    assert!(phi.is_end(256) && phi.is_control(257));
}
