use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::format::ReplyFormat;
use super::samples::SAMPLES;
use super::table::{CALL_FORMATS, REASONING_FORMATS};
use super::*;

const QWEN: &str = "<tool_call>";
const HARMONY: &str = "<|channel|> <|message|> functions";
const GEMMA: &str = "<|channel> <channel|> <|tool_call>";
const LLAMA: &str = "\"parameters\": dictionary";

fn parser(marks: &str, prompt: &str) -> ReplyParser {
    typed_parser(marks, prompt, json!({"properties": {"s": {"type": "string"}}}))
}

fn typed_parser(marks: &str, prompt: &str, parameters: Value) -> ReplyParser {
    let f = json!({"name": "f", "parameters": parameters});
    let (format, functions) = (ReplyFormat::of_template(marks), [f, json!({"name": "g"})]);
    let reader = CallReader::new(format.calls.unwrap(), functions.iter());
    ReplyParser::after(prompt, format.reasoning).with_calls(Some(reader))
}

fn feed<'a>(mut parser: ReplyParser, tokens: impl IntoIterator<Item = &'a str>) -> Parts {
    let mut parts = Parts::default();
    tokens.into_iter().for_each(|token| parser.push(token, &mut parts));
    parser.finish(&mut parts);
    parts
}

/// The reasoning, the content and the calls, which must be the same wherever the text is cut.
fn parse(marks: &str, prompt: &str, text: &str) -> Value {
    let parts = feed(parser(marks, prompt), text.split_inclusive(|_| true));
    for (at, _) in text.char_indices() {
        assert_eq!(feed(parser(marks, prompt), [&text[..at], &text[at..]]), parts, "cut at {at}");
    }
    json!([parts.reasoning, parts.content, Vec::from_iter(parts.calls.iter().map(Call::json))])
}

fn f(arguments: Value) -> Value {
    json!({"name": "f", "arguments": arguments})
}

#[test]
fn every_format_gives_reasoning_content_and_calls() {
    let calls = [f(json!({"s": "12", "n": 12})), json!({"name": "g", "arguments": {}})];
    let mut unseen: Vec<_> = CALL_FORMATS.iter().map(|format| format.marks).collect();
    for sample in SAMPLES {
        let text = [sample.reasoning, sample.calls].concat();
        assert_eq!(parse(sample.marks, "", &text), json!(["Hm.", "", calls[..sample.count]]));
        let text = [sample.reasoning, sample.before_content, "a < b, [c] to= {d}. "].concat();
        assert_eq!(parse(sample.marks, "", &text), json!(["Hm.", "a < b, [c] to= {d}. ", []]));
        let format = ReplyFormat::of_template(sample.marks).calls.unwrap();
        unseen.retain(|&marks| marks != format.marks);
    }
    assert!(unseen.is_empty(), "{unseen:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(3000) })]

    /// The text is a sample with some of its own stretches copied in, and others left out.
    #[test]
    fn any_cut_into_tokens_parses_the_same(
        sample in 0..SAMPLES.len(),
        edits in vec(any::<(Index, Index, bool)>(), 0..3),
        cuts in vec(any::<Index>(), 1..60),
    ) {
        let sample = &SAMPLES[sample];
        let mut text = [sample.reasoning, sample.calls].concat();
        let place = |text: &str, at: Index| text.floor_char_boundary(at.index(text.len() + 1));
        for (from, to, copies) in edits {
            let (from, to) = (place(&text, from), place(&text, to));
            let stretch = from..text.floor_char_boundary(from + 1 + to % 40);
            match copies {
                true => text.insert_str(to, &text.clone()[stretch]),
                false => text.replace_range(stretch, ""),
            }
        }
        let mut cuts: Vec<_> = cuts.into_iter().map(|at| place(&text, at)).collect();
        cuts.extend([0, text.len()]);
        cuts.sort_unstable();
        let tokens = cuts.windows(2).map(|pair| &text[pair[0]..pair[1]]);
        let whole = feed(parser(sample.marks, ""), [&*text]);
        prop_assert_eq!(feed(parser(sample.marks, ""), tokens), whole, "{:?}", text);
    }
}

#[test]
fn reasoning_is_kept_apart_whoever_opens_it() {
    let apart = json!(["é < b", "Yes. ", []]);
    assert_eq!(parse(QWEN, "", "\n<think>\né < b\n</think>\n\nYes. "), apart);
    assert_eq!(parse(QWEN, "<think>\n", "é < b\n</think>\n\nYes. "), apart);
    assert_eq!(parse(QWEN, "<think>\n", "cut </thi"), json!(["cut </thi", "", []]));
    for text in [" <thin", " a <think>b</think>", "<tool_cal"] {
        assert_eq!(parse(QWEN, "<think>\n\n</think>\n\n", text), json!(["", text, []]));
    }
}

#[test]
fn qwens_and_granites_formats_may_be_mixed() {
    let call = f(json!({"s": "12", "n": 12, "b": true}));
    let tags = "<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n\
                <parameter=b>\nTrue\n</parameter>\n</function>";
    for text in [
        format!("<tool_call>\n{tags}\n</tool_call>\n<tool_call>\n{tags}\n</tool_call>\n"),
        format!("<|tool_call|>[{call}, {call}]"),
        format!("<tool_call>[{call}, {call}]"),
        format!("<tool_call>[{call}}}, {call}\n}} }}]"),
        format!("<tool_call>{call}}}</tool_call><tool_call>{call}}}</tool_call>"),
    ] {
        for marks in [QWEN, "<|tool_call|>", "<tool_call><function="] {
            let parts = parse(marks, "<think>", &format!("Hm.</think>Wait.\n\n{text}"));
            assert_eq!(parts, json!(["Hm.", "Wait.", [call, call]]), "{text}");
        }
    }
    let tricky = f(json!({"s": "</tool_call>🦙"}));
    let text = format!("<tool_call>{tricky}</tool_call>").replace('🦙', r"\ud83e\udd99");
    assert_eq!(parse(QWEN, "", &text), json!(["", "", [tricky]]));
}

#[test]
fn a_broken_call_is_content() {
    let deep = format!("<|tool_call>call:f{{a:{}1{}}}", "[".repeat(70), "]".repeat(70));
    for (marks, text) in [
        (QWEN, "a <tool_call>{\"name\": "),
        (QWEN, "<tool_call>7</tool_call> b"),
        (QWEN, "<|tool_call|>[]"),
        (QWEN, "<tool_call><function=f><parameter=n>1</parameter>"),
        ("<tool_call> <arg_key>", "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value>"),
        (GEMMA, "<|tool_call>call:f{s:<|\"|>a}"),
        (GEMMA, &deep),
        (LLAMA, r#"{"name": "Ada", "parameters": {}}"#),
        (LLAMA, r#"Write {"name": "f", "parameters": {}}"#),
    ] {
        assert_eq!(parse(marks, "", text), json!(["", text, []]));
    }
    let unread = ReplyFormat::of_template("<tool_call> <invoke name=");
    assert!(unread.calls.is_none());
}

#[test]
fn a_call_within_the_reasoning_counts_only_if_it_ends_the_turn() {
    let call = f(json!({}));
    let text = format!("Hm.\n<tool_call>{call}</tool_call>\n");
    assert_eq!(parse(QWEN, "<think>", &text), json!(["Hm.", "", [call]]));
    assert_eq!(
        parse(QWEN, "<think>", &format!("{text}</think>No.")),
        json!([text.trim(), "No.", []])
    );
}

#[test]
fn text_is_held_no_longer_than_needed() {
    let (mut parser, mut parts) = (parser(QWEN, "<think>"), Parts::default());
    parser.push("Use <tool_call> tags </", &mut parts);
    assert_eq!(parts.reasoning, "Use <tool_call> tags");
    parser.push("think>A <tool_call>{\"name\": \"g\"}</tool_call>", &mut parts);
    assert_eq!((&*parts.content, parts.calls.len()), ("A", 1));
}

#[test]
fn harmonys_headers_come_in_many_forms() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let call = f(json!({"s": "<|end|>"}));
    for header in [
        " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f",
        "<|channel|>commentary to=functions.f<|constrain|>json",
    ] {
        let text = format!("{header}<|message|>{}", call["arguments"]);
        assert_eq!(parse(HARMONY, "", &text), json!(["", "", [call]]));
        let preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
        let two = format!("{thought}{preamble}{text}<|end|><|start|>assistant{text}");
        assert_eq!(parse(HARMONY, "", &two), json!(["Hm.", "Wait.", [call, call]]));
    }
    let answer = "<|channel|>final <|constrain|>JSON<|message|>{}";
    let twice = format!("<|channel|>commentary to=assistant{thought}{thought}{answer}");
    assert_eq!(parse(HARMONY, "", &twice), json!(["Hm.\nHm.", "{}", []]));
    assert_eq!(parse(HARMONY, "", &format!("{thought}<|channel|>fin")), json!(["Hm.", "", []]));

    let inline = ReplyParser::inline(ReplyFormat::of_template(HARMONY).reasoning);
    assert_eq!(
        feed(inline, [thought, answer]).content,
        "<|channel|>analysis<|message|>Hm.<|end|>{}"
    );
}

#[test]
fn gemmas_notation_nests_and_its_stray_tags_are_dropped() {
    let text = "<|channel><|channel>thought\nHm.<channel|>Wait.<channel|><|tool_call>call:f{\
                a:[1.5e3, None,{<|\"|>b:c<|\"|>:true}],s:<|\"|> \"x\\n},<|\"|>, \"q\":'r',e:[]}";
    let call = f(json!({"a": [1500.0, null, {"b:c": true}], "s": " \"x\\n},", "q": "r", "e": []}));
    assert_eq!(parse(GEMMA, "", text), json!(["Hm.", "Wait.", [call]]));
}

#[test]
fn a_bare_string_keeps_its_white_space() {
    let text = "<tool_call>f<arg_key>s</arg_key><arg_value>\n a\n</arg_value></tool_call>";
    assert_eq!(parse("<tool_call> <arg_key>", "", text)[2][0], f(json!({"s": "\n a\n"})));
    let text = "<tool_call><function=f><parameter=s>\n\n a\n\n</parameter></function>";
    assert_eq!(parse(QWEN, "", text)[2][0], f(json!({"s": "\n a\n"})));
}

#[test]
fn llamas_calls_may_follow_each_other_and_kimis_keep_their_ids() {
    let text =
        r#"<|python_tag|>{"type": "function", "name": "f", "parameters": {}}; {"name": "f"}"#;
    assert_eq!(parse(LLAMA, "", text), json!(["", "", [f(json!({})), f(json!({}))]]));
    let text = "<|tool_call_begin|>functions.f:7<|tool_call_argument_begin|>{}";
    let parts = feed(parser("<|tool_calls_section_begin|>", ""), [text]);
    assert_eq!(parts.calls[0].id.as_deref(), Some("functions.f:7"));
}

#[test]
fn the_slips_of_real_models_are_forgiven() {
    let tags = "<function=f>\n<parameter=s>\na\nb\n</parameter>\n</function>";
    let call = f(json!({"s": "a\nb"}));
    for text in [
        format!("{tags}\n</tool_call>"),
        format!("<think><tool_call>\n{tags}\n</tool_call>\n</think>\n"),
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"a\nb\"}}</tool_call>".into(),
        r#"<tool_call>{"name": "f", "parameters": {"s": "a\nb"}}"#.into(),
        format!(r#"<tool_call>{{"type": "function", "function": {call}}}"#),
    ] {
        assert_eq!(parse("<tool_call><function=", "", &text), json!(["", "", [call]]), "{text}");
    }
    for text in ["#include <functional>", "<function=other>\n</function>"] {
        assert_eq!(parse("<tool_call><function=", "", text), json!(["", text, []]));
    }
}

#[test]
fn a_value_between_tags_gets_the_type_of_its_schema() {
    let definitions = json!({"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}});
    let maybe = json!({"oneOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]});
    let either = json!({"type": ["string", "integer"]});
    for (schema, text, expected) in [
        (json!({"$ref": "#/$defs/text"}), "1.10", json!("1.10")),
        (json!({"const": "1.10"}), "1.10", json!("1.10")),
        (json!({"allOf": [{"type": "string"}]}), "true", json!("true")),
        (json!({"type": "string"}), "\"a\"", json!("\"a\"")),
        (maybe.clone(), "10115", json!("10115")),
        (maybe, "null", json!(null)),
        (either.clone(), "7", json!(7)),
        (either, "7.50", json!("7.50")),
        (json!({"anyOf": [{"type": "string"}, {"type": "array"}]}), "[1]", json!([1])),
        (json!({"type": "boolean"}), " True", json!(true)),
        (json!({"$ref": "#/$defs/loop"}), "7", json!(7)),
    ] {
        let object = json!({"properties": {"v": schema}});
        let text = format!("<tool_call><function=f><parameter=v>\n{text}\n</parameter></function>");
        for mut parameters in [json!({"anyOf": [{}, object]}), object] {
            parameters["$defs"] = definitions.clone();
            let parts = feed(typed_parser(QWEN, "", parameters), [&*text]);
            assert_eq!(parts.calls[0].arguments["v"], expected, "{schema}");
        }
    }
}

#[test]
fn what_is_written_for_a_template_is_read_back() {
    let calls = [f(json!({"s": "12", "n": [12]})), json!({"name": "g", "arguments": {}})];
    for sample in SAMPLES {
        let calls = &calls[..sample.count];
        let format = ReplyFormat::of_template(sample.marks).calls.unwrap();
        let text = format.write(&Vec::from_iter(calls));
        assert_eq!(parse(sample.marks, "", &text), json!(["", "", calls]), "{text}");
    }
}

#[test]
fn every_format_of_reasoning_is_found_by_its_marks_and_kept_apart() {
    for format in REASONING_FORMATS.iter().filter(|format| format.header.is_none()) {
        let [open, close] = format.wrapper.unwrap_or_default();
        let stray = format.strays.first().unwrap_or(&"");
        let text = format!("{}Hm.{}{open}{stray}Yes.{close}", format.open, format.close);
        let marks = format!("{} {QWEN}", format.marks.join(" "));
        assert_eq!(parse(&marks, "", &text), json!(["Hm.", "Yes.", []]), "{text}");
    }
    let (granite, xml) =
        ("<think></think><response></response><tool_call>", "<response>a</response>");
    assert_eq!(parse(granite, "", xml), json!(["", xml, []]));
}

#[test]
fn a_prefill_is_continued_wherever_it_ends_and_is_not_shown_again() {
    let answer = "<think>a b</think>c d <e <tool_call>{\"name\": \"g\"}</tool_call>";
    let rest = |begun: &str| {
        let parts = feed(parser(QWEN, "").resume(begun), [answer.strip_prefix(begun).unwrap()]);
        (parts.reasoning, parts.content, parts.calls.len())
    };
    for (end, reasoning, content) in
        [(8, " b", "c d <e"), (9, "b", "c d <e"), (19, "", " d <e"), (23, "", "e"), (40, "", "")]
    {
        assert_eq!(rest(&answer[..end]), (reasoning.into(), content.into(), 1), "{end}");
    }
}

#[test]
fn an_answer_of_one_call_ends_with_it() {
    let parts = feed(parser("<|tool_call|>", "").with_one_call(), [SAMPLES[2].calls, " more"]);
    assert_eq!((parts.calls.len(), &*parts.content), (1, ""));
}
