//! What a chat template does with each part of a conversation, found by rendering small ones.
//!
//! Many templates drop what they do not know without a word, and their source does not show it.

use serde_json::{Value, json};

use super::{CallReader, ChatTemplate, Parts, ReplyFormat, ReplyParser, history};

/// Each is whether that part reaches the prompt.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub system: bool,
    /// Mistral Nemo's template shows the system message only if a user has the last word.
    pub system_in_tool_loop: bool,
    pub two_systems: bool,
    /// A system message after the first turn.
    pub late_system: bool,
    pub two_users: bool,
    pub tools: bool,
    pub call: bool,
    pub call_beside_content: bool,
    /// Two calls in one message.
    pub two_calls: bool,
    pub results: bool,
    /// Whether the template writes a call in a way that its row of the table cannot read.
    pub has_other_calls: bool,
}

/// Each text of a trial begins with this.
const WORD: &str = "zq";
/// A call, with all that a template puts around it, is far shorter than this.
const LONGEST_CALL: usize = 2048;

fn say(role: &str, number: u8) -> Value {
    json!({"role": role, "content": format!("{WORD}{number}")})
}

/// A question, and a turn with `count` calls and their results.
fn exchange(content: &str, count: u8) -> Vec<Value> {
    let id = |number| format!("call{number:05}");
    let call = |number| {
        let function = json!({"name": "probe", "arguments": {"key": format!("{WORD}c{number}")}});
        json!({"id": id(number), "type": "function", "function": function})
    };
    let calls = Vec::from_iter((0..count).map(call));
    let results = (0..count).map(|number| {
        json!({"role": "tool", "content": format!("{WORD}r{number}"), "tool_call_id": id(number)})
    });
    let turn = json!({"role": "assistant", "content": content, "tool_calls": calls});
    [say("user", 0), turn].into_iter().chain(results).collect()
}

impl Habits {
    /// Templates differ `with_tools`, and some fail without.
    pub fn of(template: &ChatTemplate, format: ReplyFormat, with_tools: bool) -> Self {
        let key = json!({"type": "string", "description": "A key."});
        let function = json!({
            "name": "probe",
            "description": "A tool.",
            "parameters": {"type": "object", "properties": {"key": key}, "required": ["key"]},
        });
        let render = |mut messages: Vec<Value>| {
            let mut tools = [json!({"type": "function", "function": function})];
            history::rename_parts(template.source(), &mut messages, &mut tools);
            let mut variables = json!({"messages": messages, "tools": with_tools.then_some(tools)});
            template.render(&mut variables, 0).unwrap_or_default()
        };
        let shows = |roles: &[&str]| {
            let text = render(roles.iter().zip(0..).map(|(role, at)| say(role, at)).collect());
            (0..roles.len()).all(|at| text.contains(&format!("{WORD}{at}")))
        };
        let has = |text: &str, part: &str| text.contains(&format!("{WORD}{part}"));
        let one_call = render(exchange("", 1));
        Self {
            system: shows(&["system", "user"]),
            system_in_tool_loop: has(
                &render([vec![say("system", 9)], exchange("", 1)].concat()),
                "9",
            ),
            two_systems: shows(&["system", "system", "user"]),
            late_system: shows(&["system", "user", "assistant", "system", "user"]),
            two_users: shows(&["user", "user"]),
            tools: render(vec![say("user", 0)]).contains("probe"),
            call: has(&one_call, "c0"),
            call_beside_content: has(&render(exchange("Wait.", 1)), "c0"),
            two_calls: has(&render(exchange("", 2)), "c1"),
            results: has(&one_call, "r0"),
            has_other_calls: has(&one_call, "c0") && !can_read(&one_call, format, &function),
        }
    }
}

/// Whether the parser finds the trial's call in `prompt`, from wherever the turn may begin.
fn can_read(prompt: &str, format: ReplyFormat, function: &Value) -> bool {
    let Some(calls) = format.calls else { return false };
    let turn = prompt.split_once(&format!("{WORD}0")).map_or(prompt, |(_, turn)| turn);
    let turn = &turn[..turn.floor_char_boundary(LONGEST_CALL)];
    let expected = json!({"name": "probe", "arguments": {"key": format!("{WORD}c0")}});
    let argument = turn.find(&format!("{WORD}c0")).unwrap_or(0);
    turn[..argument].char_indices().any(|(start, _)| {
        let reader = CallReader::new(calls, [function].into_iter());
        let mut parser = ReplyParser::after("", format.reasoning).with_calls(Some(reader));
        let mut parts = Parts::default();
        parser.push(&turn[start..], &mut parts);
        parser.finish(&mut parts);
        parts.calls.first().is_some_and(|call| call.json() == expected)
    })
}
