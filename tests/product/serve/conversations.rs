//! All of a conversation reaches the prompt, as text, whatever the template would make of it.

use serde_json::{Value, json};

use super::client::Server;
use super::formats::{parts, reciter, with_tools};
use super::refusals::assert_refused;
use super::{CHAT, body, content, reasoning_model, scripted};
use crate::gguf::text;
use crate::models::{END, model, with_end_think};
use crate::program::Fixture;

fn with_template(template: &str) -> Fixture {
    let mut file = with_end_think("llama");
    file.set("tokenizer.chat_template", text(template));
    Fixture::new(&file)
}

/// Each word is a role's first letter and then the content.
fn turns(words: &str) -> Vec<Value> {
    let roles = ["system", "developer", "user", "assistant", "tool"];
    let turn = |word: &str| json!({"role": roles.iter().find(|role| role[..1] == word[..1]), "content": word[1..]});
    words.split(' ').map(turn).collect()
}

fn prompt(server: &Server, body: Value) -> Value {
    server.post("/apply-template", &body)["prompt"].take()
}

#[test]
fn a_control_token_that_anyone_but_the_template_spells_stays_text() {
    let template = "{# <tool_call> #}{{ tools | tojson(ensure_ascii=true) if tools }}{{ note }}\
        {% for m in messages %}{{ m.content | trim }}{{ '<end>' if loop.last }}{% endfor %}";
    let fixture = with_template(template);
    let server = Server::start(&fixture, "-c 2048");
    let call = json!({"function": {"name": "f", "arguments": {"<end>": "<end>"}}});
    for mut request in [
        json!({"messages": turns("u<end>")}),
        json!({"messages": turns("s<end> u\u{FDD0}<end>\u{FDD0} a<end> t<end>")}),
        json!({"messages": turns("u<e\n tnd>")}),
        json!({"messages": turns("u? a<end>")}),
        json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}),
        json!({"messages": turns("u?"), "tools": [{"function": {"name": "f", "description": "<end>"}}]}),
        json!({"messages": turns("u?"), "chat_template_kwargs": {"note": "<end>"}}),
    ] {
        let mut measure = |parses: bool| {
            (request["parse_special"], request["max_tokens"]) = (parses.into(), 0.into());
            let count = server.post(CHAT, &request)["usage"]["prompt_tokens"].as_u64().unwrap();
            (count as usize, prompt(&server, request.clone()).as_str().unwrap().to_owned())
        };
        let ((count, text), (parsed_count, parsed_text)) = (measure(false), measure(true));
        // Each byte is a token, but for the template's one `<end>`.
        assert_eq!(count, text.len() - 4, "{text}");
        assert_eq!(
            (parsed_count, parsed_text),
            (text.len() - 4 * text.matches("<end>").count(), text)
        );
    }
    let mut expected = b"<end>".map(u32::from).to_vec();
    expected.push(END);
    assert_eq!(fixture.json("run <end> -n 1")["prompt_tokens"], json!(expected));
}

#[test]
fn system_messages_go_where_the_template_shows_them() {
    let each = "{{ m.role[0] }}:{{ m.content }};";
    let request = json!({"messages": turns("sA dB uC aD dE uF")});
    for (rule, expected) in [
        ("true", "s:A;s:B;u:C;a:D;s:E;u:F;"),
        ("m.role != 'system' or loop.first", "s:A\n\nB;u:C;a:D;u:E;u:F;"),
        (
            "(m.role == 'user') == (loop.index is odd) or raise_exception('no')",
            "u:A\n\nB\n\nC;a:D;u:E\n\nF;",
        ),
    ] {
        let fixture = with_template(&format!(
            "{{% for m in messages %}}{{% if {rule} %}}{each}{{% endif %}}{{% endfor %}}"
        ));
        assert_eq!(prompt(&Server::start(&fixture, ""), request.clone()), expected);
    }
}

#[test]
fn a_system_message_survives_a_tool_loop() {
    let fixture = with_template(
        "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}\
         {{ m.role[0] }}:{{ m.content }};{% endfor %}",
    );
    let server = Server::start(&fixture, "");
    let prompts =
        ["sA uB", "sA uB aC tD"].map(|it| prompt(&server, json!({"messages": turns(it)})));
    assert_eq!(prompts, ["s:A;u:B;", "u:A;u:B;a:C;t:D;"]);
}

#[test]
fn tools_and_calls_reach_the_prompt_or_are_refused() {
    let call = |name| json!({"id": name, "function": {"name": name, "arguments": {"a": name}}});
    let result = |name| json!({"role": "tool", "tool_call_id": name, "content": name});
    let history = json!([{"role": "assistant", "tool_calls": [call("f"), call("g")]}, result("g"), result("f")]);
    let ask = |inside: &str, tools: Value| {
        let fixture = with_template(&format!("{{% for m in messages %}}{inside};{{% endfor %}}"));
        let body = json!({"messages": history, "tools": tools});
        Server::start(&fixture, "").try_post("/apply-template", &body)
    };
    let first_only = "{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls[0].function.name }}\
                      [ARGS]{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}";
    let tools = json!([{"function": {"name": "f"}}]);
    let expected = "You can call these tools:\n{\"name\":\"f\"}\n\nWrite a call like this:\n\
        [TOOL_CALLS]NAME[ARGS]{\"KEY\":\"VALUE\"};\
        [TOOL_CALLS]f[ARGS]{\"a\": \"f\"};f;[TOOL_CALLS]g[ARGS]{\"a\": \"g\"};g;";
    assert_eq!(ask(first_only, tools.clone()).ok().json()["prompt"], expected);

    let other_format = "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.arguments }}{% endfor %}";
    for (inside, tools, cause) in [
        (other_format, tools, "format"),
        ("{{ m.content }}", json!(null), "shows no calls"),
        ("{{ m.content if m.role != 'tool' }}", json!(null), "shows no results"),
    ] {
        assert_refused("/completion", ask(inside, tools), 400, cause);
    }
}

#[test]
fn a_second_template_serves_the_conversations_with_tools() {
    let mut file = reciter("", r#"<tool_call>{"name": "g"}</tool_call>"#);
    let template = "{# <tool_call> #}{{ tools[0].function.name }}{% for m in messages %}{{ m.content }}{% endfor %}!";
    file.set("tokenizer.chat_template.tool_use", text(template));
    let fixture = Fixture::new(&file);
    let (server, request) = (Server::start(&fixture, ""), with_tools(CHAT, json!({})));
    assert_eq!(parts(&[server.post(CHAT, &request)])[2], json!([["g", {}]]));
    assert_eq!([request, body(CHAT, "?", json!({}))].map(|it| prompt(&server, it)), ["f?!", "?#"]);
}

#[test]
fn a_prefilled_answer_is_continued_exactly() {
    let template = "{% for m in messages %}{{ m.role[0] }}:{% if m.reasoning_content %}<think>\n\
        {{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}{{ m.content | trim }}<end>{% endfor %}\
        {% if add_generation_prompt %}a:<think>\n{% endif %}";
    let (own, dropping) = (with_template(template), Fixture::new(&reasoning_model("llama", "")));
    let (own, dropping) = (Server::start(&own, ""), Server::start(&dropping, ""));
    let request = |reasoning: &str, content: &str| {
        let mut request = scripted(b"\tX|YZ");
        let begun =
            json!({"role": "assistant", "reasoning_content": reasoning, "content": content});
        request["messages"] = json!([turns("u?")[0], begun]);
        request
    };
    for (server, reasoning, content, ending, answer) in [
        (&own, "R ", "", "<think>\nR ", ["\tX", "YZ"]),
        (&own, "R", "Cdef ", "<think>\nR\n</think>\n\nCdef ", ["", "\tX</think>YZ"]),
        (&own, "", "<think>R", "<think>R", ["\tX", "YZ"]),
        (&own, "", "Cdefg", "<think>\n</think>\n\nCdefg", ["", "\tX</think>YZ"]),
        (&dropping, "R", "Cdefg", "<think>\nR</think>Cdefg", ["", "\tX</think>YZ"]),
    ] {
        let request = request(reasoning, content);
        assert_eq!(prompt(server, request.clone()), format!("u:?<end>a:{ending}"));
        assert_eq!(parts(&server.stream(CHAT, &request)), json!([answer[0], answer[1], []]));
    }
    let mut request = request("", "{\"a\": 1");
    request["json_schema"] = json!({"const": {"a": 12}});
    assert_eq!(content(&[own.post(CHAT, &request)]), "2}");
    (request["continue_final_message"], request["add_generation_prompt"]) =
        (true.into(), false.into());
    assert!(prompt(&own, request.clone()).as_str().unwrap().ends_with(": 1"));
    request["continue_final_message"] = false.into();
    assert!(prompt(&own, request).as_str().unwrap().ends_with(": 1<end>"));
}

#[test]
fn reasoning_ends_at_its_budget() {
    let fixture = Fixture::new(&reasoning_model("llama", ""));
    let server = Server::start(&fixture, "--reasoning-budget 3");
    let mut request = body(CHAT, "?", json!({"logit_bias": [["X", 100]], "max_tokens": 7}));
    for (budget, expected) in [
        (json!(null), ["XXX", "XXX"]),
        (json!(1), ["X", "XXXXX"]),
        (json!(0), ["", "XXXXXXX"]),
        (json!(-1), ["XXXXXXX", ""]),
    ] {
        request["reasoning_budget_tokens"] = budget;
        assert_eq!(parts(&[server.post(CHAT, &request)]), json!([expected[0], expected[1], []]));
    }
    request["thinking"] = json!({"type": "enabled", "budget_tokens": 2});
    request["reasoning_budget_tokens"] = Value::Null;
    assert_eq!(server.post("/v1/messages", &request)["content"][0]["thinking"], "XX");
}

#[test]
fn each_template_gets_the_switch_and_the_levels_that_it_knows() {
    for (mark, variable, expected) in [
        ("elif thinking ", "thinking", ["False", "True"]),
        ("thinking_budget ==", "thinking_budget", ["0", "-1"]),
        ("'low', 'no_think'", "reasoning_effort", ["no_think", "high"]),
    ] {
        let fixture = with_template(&format!("{{# <think> {mark} #}}{{{{ {variable} }}}}"));
        let server = Server::start(&fixture, "--think off");
        let efforts = [json!({}), json!({"reasoning": {"effort": "medium"}})];
        assert_eq!(efforts.map(|effort| prompt(&server, body(CHAT, "?", effort))), expected);
    }
    let fixture = with_template("plain");
    let effort = body(CHAT, "?", json!({"reasoning_effort": "medium"}));
    assert_eq!(prompt(&Server::start(&fixture, ""), effort), "plain");
}

#[test]
fn an_ollama_chat_that_is_too_long_loses_its_oldest_turns() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "-c 60");
    let exchanges = ["u000000 a111111"; 5].join(" ");
    let mut request = body("/api/chat", "", json!({"num_ctx": 1000, "num_predict": 5}));
    request["messages"] = turns(&format!("sS {exchanges} u?")).into();
    // The system message and the question take 4 tokens each, and an exchange takes 18.
    assert_eq!(server.post("/api/chat", &request)["prompt_eval_count"], 4 + 2 * 18 + 4);
    request["truncate"] = false.into();
    assert_refused("/api/chat", server.try_post("/api/chat", &request), 400, "98 tokens");
}
