//! Each family's reasoning and calls, from a model that recites them.

use serde_json::{Value, json};

use super::client::Server;
use super::samples::SAMPLES;
use super::{CHAT, body, content, joined};
use crate::gguf::{File, Tensor, float, int, ints, text, texts};
use crate::program::Fixture;

const GEMMA: &str = "<|channel> <channel|> <|tool_call>";
const HARMONY: &str = "<|channel|> <|message|> functions";

/// GPT-2 spells each byte as a printable character.
fn byte_spelling(byte: u8) -> String {
    let is_moved = |byte: &u8| matches!(byte, 0..=0x20 | 0x7f..=0xa0 | 0xad);
    let moved = || char::from_u32(256 + (0..byte).filter(is_moved).count() as u32).unwrap();
    if is_moved(&byte) { moved() } else { byte.into() }.into()
}

/// Cuts `answer` before and after each tag.
fn pieces(answer: &str) -> Vec<&str> {
    let ends = answer.match_indices(['>', ']']).map(|(at, _)| at + 1);
    let starts = answer.match_indices(['<', '[']).map(|(at, _)| at);
    let mut cuts: Vec<_> = starts.chain(ends).chain([0, answer.len()]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2).map(|pair| &answer[pair[0]..pair[1]]).collect()
}

/// A model that gives `answer` to any prompt. Each tag with bars or capitals is a control token.
pub fn reciter(marks: &str, answer: &str) -> File {
    const WIDTH: usize = 128;
    const FIRST: usize = 257;
    let pieces = pieces(answer);
    let is_control = |&(at, piece): &(usize, &&str)| {
        let is_tag = piece.starts_with("<|") || piece.ends_with("｜>") || piece.ends_with("S]");
        is_tag && !pieces[..at].contains(piece)
    };
    let mut tokens: Vec<_> = (0..=255).map(byte_spelling).chain(["ab".into()]).collect();
    tokens.extend(pieces.iter().chain(&["<|return|>", "<|call|>"]).map(|&piece| piece.into()));
    let kinds = pieces.iter().enumerate().map(|piece| if is_control(&piece) { 3 } else { 4 });

    // Each piece has a channel of its own, which the head turns into the next piece.
    let (mut embeddings, mut head) =
        (vec![0.0; tokens.len() * WIDTH], vec![0.0; tokens.len() * WIDTH]);
    for token in 0..tokens.len() {
        embeddings[token * WIDTH + (token + 1).saturating_sub(FIRST)] = 1.0;
    }
    (0..=pieces.len()).for_each(|channel| head[(FIRST + channel) * WIDTH + channel] = 9.0);

    let mut file = File::default();
    let mut add = |name: &str, shape: &[usize], values: &[f32]| {
        let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        file.tensors
            .insert(format!("{name}.weight"), Tensor { shape: shape.into(), kind: 0, data });
    };
    add("token_embd", &[WIDTH, tokens.len()], &embeddings);
    add("output", &[WIDTH, tokens.len()], &head);
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
        add(name, &[WIDTH], &[1.0; WIDTH]);
    }
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"] {
        add(&format!("blk.0.{name}"), &[WIDTH; 2], &vec![0.0; WIDTH * WIDTH]);
    }
    let template = "{{ reasoning_effort }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}\
        {% for m in messages %}{{ m.content }}{% endfor %}#";
    for (key, value) in [
        ("general.architecture", text("llama")),
        ("llama.block_count", int(1)),
        ("llama.context_length", int(512)),
        ("llama.embedding_length", int(WIDTH)),
        ("llama.feed_forward_length", int(WIDTH)),
        ("llama.attention.head_count", int(4)),
        ("llama.attention.layer_norm_rms_epsilon", float(1e-6)),
        ("tokenizer.ggml.model", text("gpt2")),
        ("tokenizer.ggml.pre", text("qwen2")),
        ("tokenizer.ggml.tokens", texts(&tokens)),
        ("tokenizer.ggml.token_type", ints([1; FIRST].into_iter().chain(kinds).chain([3, 3]))),
        ("tokenizer.ggml.merges", texts(&["a b".into()])),
        ("tokenizer.ggml.eos_token_id", int(tokens.len() - 1)),
        ("tokenizer.chat_template", text(&format!("{{# {marks} #}}{template}"))),
    ] {
        file.set(key, value);
    }
    file
}

pub fn with_tools(route: &str, parameters: Value) -> Value {
    let mut body = body(route, "?", json!({"temperature": 0, "max_tokens": 80}));
    let functions = [json!({"name": "f", "parameters": parameters}), json!({"name": "g"})];
    body["tools"] = functions.into_iter().map(|function| json!({"function": function})).collect();
    body
}

/// The reasoning, the content, and each call's name and arguments, from either protocol.
pub fn parts(events: &[Value]) -> Value {
    let holders = ["/message", "/choices/0/message", "/choices/0/delta"];
    let messages =
        events.iter().filter_map(|event| holders.iter().find_map(|at| event.pointer(at)));
    let messages: Vec<_> = messages.cloned().collect();
    let calls = messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
    let calls = calls.map(|call| {
        let arguments = &call["function"]["arguments"];
        let parsed = arguments.as_str().map(|text| serde_json::from_str::<Value>(text).unwrap());
        json!([call["function"]["name"], parsed.as_ref().unwrap_or(arguments)])
    });
    let reasoning = joined(&messages, &["/thinking", "/reasoning_content"]);
    json!([reasoning, content(events), Vec::from_iter(calls)])
}

#[test]
fn calls_are_read_and_their_grammar_admits_them() {
    let parameters = json!({"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}});
    let calls = [json!(["f", {"n": 12, "s": "12"}]), json!(["g", {}])];
    for sample in SAMPLES {
        let fixture =
            Fixture::new(&reciter(sample.marks, &[sample.reasoning, sample.calls].concat()));
        let server = Server::start(&fixture, "");
        for route in [CHAT, "/api/chat"] {
            for (choice, strict) in [("auto", false), ("auto", true), ("required", false)] {
                let mut body = with_tools(route, parameters.clone());
                (body["tool_choice"], body["tools"][0]["function"]["strict"]) =
                    (choice.into(), strict.into());
                for events in [server.stream(route, &body), vec![server.post(route, &body)]] {
                    let expected = json!(["Hm.", "", calls[..sample.count]]);
                    assert_eq!(parts(&events), expected, "{}: {choice}, {strict}", sample.marks);
                }
            }
        }
    }
}

#[test]
fn content_follows_the_reasoning_in_every_command() {
    for sample in SAMPLES.iter().filter(|sample| !sample.reasoning.starts_with("<think>")) {
        let answer = [sample.reasoning, sample.before_content, "{}"].concat();
        let fixture = Fixture::new(&reciter(sample.marks, &answer));
        let server = Server::start(&fixture, "");
        let mut body = with_tools(CHAT, json!({}));
        body["tools"][0]["function"]["strict"] = true.into();
        for kind in ["text", "json_object"] {
            body["response_format"] = json!({"type": kind});
            assert_eq!(parts(&server.stream(CHAT, &body)), json!(["Hm.", "{}", []]), "{answer}");
        }
        assert_eq!(fixture.pipe("chat --temp 0", b"?").stdout, b"{}\n");
        let report = fixture.json("run ? --temp 0");
        if answer.contains("<think>") {
            assert_eq!(report["text"], answer);
        } else {
            assert_eq!([&report["reasoning"], &report["text"]], ["Hm.", "{}"]);
            assert_eq!(fixture.stdout("run ? --temp 0"), "{}\n");
        }
    }
}

#[test]
fn reasoning_is_turned_off_where_the_template_has_no_switch() {
    let prompt = |template: &str, effort: &str| {
        let mut file = reciter("", "!");
        file.set("tokenizer.chat_template", text(template));
        let body = body(CHAT, "?", json!({"reasoning_effort": effort}));
        Server::start(&Fixture::new(&file), "").post("/apply-template", &body)["prompt"].take()
    };
    let harmony = format!("{{# {HARMONY} #}}{{{{ reasoning_effort }}}}:");
    for (template, effort, expected) in [
        (&*harmony, "max", "high:"),
        (&harmony, "none", "low:<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("a:<think>\n{{ '' }}", "none", "a:<think>\n</think>\n\n"),
        ("{# [THINK] #}a:", "none", "a:[THINK][/THINK]"),
        ("{# <think> #}{{ thinking if thinking is defined }}", "low", "True"),
        ("{# <|turn>model #}a<turn|>\n{{ '' }}", "", "a<turn|>\n<|turn>model\n"),
    ] {
        assert_eq!(prompt(template, effort), expected);
    }
    let fixture = Fixture::new(&reciter(HARMONY, "!"));
    assert_eq!(fixture.json("run ? --think high")["prompt_tokens"], json!(b"high?#"));
}

#[test]
fn a_schema_holds_in_gemmas_notation() {
    let node = json!({
        "properties": {"next": {"$ref": "#/$defs/node"}, "v": {"type": ["integer", "null"]}},
    });
    let parameters = json!({
        "properties": {
            "unit": {"anyOf": [{"const": "K"}, {"type": "boolean"}]},
            "Days": {"type": "array", "items": {"type": "integer", "maximum": 9}, "maxItems": 2},
            "node": {"$ref": "#/$defs/node"},
            "a b": {},
        },
        "required": ["unit"],
        "$defs": {"node": node},
    });
    for (arguments, fits) in [
        ("{unit:'K'}", true),
        ("{'a b':{x:[1,'y']},Days:[1,9],node:{next:{v:null},v:3},unit:false}", true),
        ("{Days:[1,2,3],unit:true}", false),
        ("{Days:[10],unit:true}", false),
        ("{unit:'C'}", false),
        ("{node:{}}", false),
    ] {
        let answer = format!("<|tool_call>call:f{}<tool_call|>", arguments.replace('\'', "<|\"|>"));
        let fixture = Fixture::new(&reciter(GEMMA, &answer));
        let server = Server::start(&fixture, "");
        let mut body = with_tools(CHAT, parameters.clone());
        let free = parts(&[server.post(CHAT, &body)]);
        assert_eq!(free[2][0][0], "f");
        body["tool_choice"] = "required".into();
        assert_eq!(parts(&[server.post(CHAT, &body)]) == free, fits, "{arguments}");
    }
}

#[test]
fn llamas_tag_is_no_way_around_a_strict_schema() {
    for (n, fits) in [(1, true), (2, false)] {
        let answer = format!(r#"<|python_tag|>{{"name": "f", "parameters": {{"n": {n}}}}}"#);
        let fixture = Fixture::new(&reciter(r#""parameters": dictionary"#, &answer));
        let mut body = with_tools(CHAT, json!({"properties": {"n": {"const": 1}}}));
        body["tools"][0]["function"]["strict"] = true.into();
        let found = parts(&[Server::start(&fixture, "").post(CHAT, &body)]);
        assert_eq!(found[2][0] == json!(["f", {"n": n}]), fits, "{found}");
    }
}

#[test]
fn a_forced_call_gets_its_arguments_from_any_ordinary_schema() {
    let object = json!({"properties": {"n": {"type": "integer"}, "s": {"$ref": "#/$defs/s"}}});
    let awkward = json!({
        "a": {"type": "string", "pattern": "^(?!-)", "format": "file-path"},
        "b": {"type": "array", "uniqueItems": true, "items": {"not": {}}},
        "c": {"oneOf": [{"type": "string"}, {"propertyNames": {"type": "string"}}]},
    });
    let mut wider = object.clone();
    wider["properties"].as_object_mut().unwrap().extend(awkward.as_object().unwrap().clone());
    for sample in [&SAMPLES[0], &SAMPLES[1], &SAMPLES[4]] {
        let fixture = Fixture::new(&reciter(sample.marks, sample.calls));
        let server = Server::start(&fixture, "");
        let roots = [json!({"$ref": "#/$defs/root"}), json!({"anyOf": [object]}), wider.clone()];
        for mut parameters in roots {
            parameters["$defs"] = json!({"root": object, "s": {"enum": ["12", "13"]}});
            for choice in ["auto", "required"] {
                let mut body = with_tools(CHAT, parameters.clone());
                (body["tool_choice"], body["parallel_tool_calls"]) = (choice.into(), false.into());
                let calls = parts(&[server.post(CHAT, &body)])[2].take();
                assert_eq!(calls, json!([["f", {"n": 12, "s": "12"}]]), "{parameters}");
            }
        }
    }
}
