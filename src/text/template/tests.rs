use std::time::{Duration, Instant};

use serde_json::json;

use super::ChatTemplate;
use crate::gguf::{Metadata, Strings};
use crate::text::{Message, Tokenizer};

fn template(source: Option<&str>) -> Option<ChatTemplate> {
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "llama");
    metadata.set("tokenizer.ggml.tokens", Strings::from_iter(["<s>", "</s>"]));
    if let Some(source) = source {
        metadata.set("tokenizer.chat_template", source);
    }
    let tokenizer = Tokenizer::new(&mut metadata).unwrap();
    ChatTemplate::new(&metadata, ChatTemplate::KEY, &tokenizer).unwrap()
}

fn render(source: &str) -> crate::Result<String> {
    template(Some(source))
        .unwrap()
        .render(&mut json!({"messages": [Message::user("hi")]}), usize::MAX)
}

#[test]
fn a_conversation_reaches_the_template() {
    let source = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}\
                  {% endfor %}{{ add_generation_prompt }},{{ enable_thinking }}";
    let messages = [Message::system("a"), Message::user("b"), Message::assistant("c")];
    for (thinking, printed) in [(true, "True"), (false, "False")] {
        let text = template(Some(source))
            .unwrap()
            .render(&mut json!({"messages": messages, "enable_thinking": thinking}), 0);
        let expected = format!("<s>system:a</s>user:b</s>assistant:c</s>True,{printed}");
        assert_eq!(text.unwrap(), expected);
    }
    assert!(template(None).is_none());
}

/// Recorded from Jinja2 3.1, with the settings and the `tojson` that transformers gives it.
#[test]
fn output_matches_jinja2() {
    let variables = json!({
        "messages": [
            { "role": "user", "content": " hi\u{1f}" },
            { "role": "assistant", "content": "<think>a</think> b" },
        ],
        "data": { "z": ["é<'\n", "\"'\u{a0}", null, true], "a": {}, "f": [1e-7, 2.0, 1e16] },
    });
    for (source, expected) in [
        ("  {% if true %}\r\n a\r\n  {% endif %}\nb\n", " a\nb"),
        (
            "{% for m in messages[::-1] if m.role.startswith(('u', 'a')) %}{{ loop.index0 }}{{ m.role }}{% endfor %}",
            "0assistant1user",
        ),
        (
            "{% set ns = namespace(n=0) %}{% for i in range(9) %}{% if i > 3 %}{% break %}{% endif %}{% set ns.n = ns.n + 2 * i %}{% endfor %}{{ ns.n }}",
            "12",
        ),
        (
            "{{ messages[1].content.split('</think>')[-1].lstrip() }}|{{ messages[0].content | trim }}|",
            "b|hi|",
        ),
        (
            "{%- generation -%} x {%- endgeneration %}\n generation {{ '{% generation %}' }}",
            "x generation {% generation %}",
        ),
        (
            "{{ data | tojson }}",
            concat!(
                r#"{"z": ["é<'\n", "\"'"#,
                "\u{a0}",
                r#"", null, true], "a": {}, "f": [1e-07, 2.0, 1e+16]}"#
            ),
        ),
        (
            "{{ data.z | tojson(ensure_ascii=true, separators=(',', ':')) }}",
            r#"["\u00e9<'\n","\"'\u00a0",null,true]"#,
        ),
        (
            "{{ {'b': [1], 'a': {}} | tojson(indent=2, sort_keys=true) }}",
            "{\n  \"a\": {},\n  \"b\": [\n    1\n  ]\n}",
        ),
        (
            "{{ data }}",
            r#"{'z': ["é<'\n", '"\'\xa0', None, True], 'a': {}, 'f': [1e-07, 2.0, 1e+16]}"#,
        ),
        (
            "{{ none }} {{ true }} {{ missing }}{{ 'x' ~ [none, 'y'] }} {{ [['a'], 1] | join(',') }}",
            "None True x[None, 'y'] ['a'],1",
        ),
        (
            "{{ tools is none }} {{ tools is iterable }} {{ 'a' is sequence }} {{ missing | length }}",
            "True False True 0",
        ),
        (
            "{% macro f(n, s='-') %}{{ s * n }}{{ f(n - 1) if n else '' }}{% endmacro %}{{ f(*[2, '+']) | replace('+', '*', 1) }}",
            "*+-",
        ),
        (
            "{% for x in [[1, [2]], 3] recursive %}({{ loop(x) if x is iterable else x }}){% else %}empty{% endfor %}",
            "((1)((2)))(3)",
        ),
    ] {
        let text = template(Some(source)).unwrap().render(&mut variables.clone(), 0);
        assert_eq!(text.unwrap(), expected, "{source}");
    }
}

/// Recorded from Python.
#[test]
fn slices_match_python() {
    let source = "{% set s = 'aébc' %}{{ s[::-1] }}|{{ s[1:5:-1] }}|{{ s[9::-2] }}|{{ s[:-9:-1] }}|{{ s[-9::-1] }}|\
        {{ s[-2:0:-1] }}|{{ s[1:] }}|{{ s[:-1] }}|{{ s[-9:9:2] }}|{{ s[3:1] }}|{{ s[:0:-1] }}";
    assert_eq!(render(source).unwrap(), "cbéa||cé|cbéa||bé|ébc|aéb|ab||cbé");
    assert_eq!(render("{{ [][::-1] }}{{ ''[::-1] }}{{ [1, 2, 3][:0:-1] }}").unwrap(), "[][3, 2]");
}

#[test]
fn strftime_now_gives_the_date() {
    let date = render("{{ strftime_now('%d %b %Y') }}").unwrap();
    let date = chrono::NaiveDate::parse_from_str(&date, "%d %b %Y").unwrap();
    assert!((chrono::Local::now().date_naive() - date).num_days().abs() <= 1);
}

#[test]
fn failures_name_their_cause() {
    for (source, cause) in [
        ("{{ raise_exception('no \x1b[31m') }}", "refuses this conversation: no \\u{1b}[31m"),
        ("\n\n{% if %}", "at line 3"),
        ("\n{{ messages | unheard_of }}", "at line 2: filter unheard_of is unknown"),
        ("{% for tool in tools %}{% endfor %}", "none is not iterable"),
        ("{{ missing | tojson }}", "tojson cannot write"),
        ("{{ strftime_now('%!') }}", "not a date format"),
    ] {
        let message = render(source).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn runaway_templates_are_refused() {
    let repeated = |step| {
        format!(
            "{{% set ns = namespace(s='ab', l=[1]) %}}{{% set many = range(10000) %}}\
             {{% for i in many %}}{step}{{% endfor %}}"
        )
    };
    assert_eq!(render(&repeated("{% break %}")).unwrap(), "");
    let grows = "grow without end";
    for (source, cause) in [
        (repeated("{% for j in many %}{% endfor %}"), "too long"),
        (repeated("{% set ns.s = ns.s + ns.s %}"), grows),
        (repeated("{% set ns.s = ns.s ~ ns.s %}"), grows),
        (repeated("{% set ns.s %}{{ ns.s }}{{ ns.s }}{% endset %}"), grows),
        (repeated("{% set ns.l = [ns.l, ns.l] %}"), grows),
        (repeated("{% set ns.l = [ns.l] %}"), grows),
        (repeated("{% set ns.l = ns %}"), grows),
        ("{% set ns = namespace() %}{% set held = [ns] %}".into(), grows),
        (repeated(&"x".repeat(100_000)), grows),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('ab') }}".into(), grows),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(), "recursion"),
        ("{{ ('x' * 99999999)[0] }}".into(), grows),
        ("{% for i in range(3) %}{{ 'x' * 100000 }}{% endfor %}".into(), grows),
        ("{% set s = 'x' * 300000 %}".into(), grows),
        ("{% set s = 'x' * 100000 %}{{ s | map('concatenate', s) }}".into(), grows),
        (format!("{{{{ dict({}) }}}}", "*'ab',".repeat(9)), "unpacks over 8"),
        (format!("{{{{ {}{} | tojson(indent=8) }}}}", "[".repeat(40), "]".repeat(40)), "this deep"),
        ("{{ [1] * 10 ** 12 }}".into(), grows),
        ("{% set s = 'x' * 200000 %}{{ s.replace('x', s) }}".into(), grows),
        ("{% set s = 'x' * 200000 %}{{ s | join(s) }}".into(), grows),
        ("{{ 'a\nb' | indent(10 ** 12) }}".into(), grows),
        ("{{ [1] | batch(10 ** 12, 0) }}".into(), grows),
        ("{{ '%999999999999s' | format(1) }}".into(), grows),
        (format!("{{{{ {}1 }}}}", "not ".repeat(20_000)), "in one tag"),
        (format!("{{% if 0 %}}{}{{% endif %}}", "{%elif 0%}".repeat(20_000)), "elifs"),
        ("x".repeat(1 << 20), "KiB long"),
    ] {
        // The frugal limits are reached long before the deadline, even on a busy machine.
        let (start, frugal) = (Instant::now(), source.contains("in many"));
        let result = template(Some(&source))
            .unwrap()
            .render(&mut json!({}), if frugal { 0 } else { usize::MAX });
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{source:.200}: {message}");
        assert!(start.elapsed() < Duration::from_secs(10), "{source:.200}");
    }
}

#[test]
fn the_deepest_allowed_nesting_fits_the_stack() {
    let branches = "{%elif 0%}".repeat(4_096);
    for chain in ["not ".repeat(8_188) + "true", "true".to_owned() + &"|safe".repeat(4_094)] {
        let source = format!("{{% if 0 %}}{branches}{{% else %}}{{{{ {chain} }}}}{{% endif %}}");
        assert_eq!(render(&source).unwrap(), "True");
    }
}

#[test]
fn the_limits_grow_with_the_conversation() {
    let content = "x".repeat(4 << 20);
    let template = template(Some("{{ '<' + messages[0].content + '>' }}")).unwrap();
    let text = template.render(&mut json!({"messages": [Message::user(&content)]}), usize::MAX);
    assert_eq!(text.unwrap().len(), content.len() + 2);
}

#[test]
fn a_list_in_a_namespace_serves_as_a_queue() {
    let source = "{% set ns = namespace(ids=[]) %}\
                  {% for id in 'abc' %}{% set _ = ns.ids.append(id ~ 1) %}{% endfor %}\
                  {% set first = ns.ids.pop(0) %}{%- set last=ns.ids.pop() -%}\
                  {{ [first, last, ns.ids] }}";
    assert_eq!(render(source).unwrap(), "['a1', 'c1', ['b1']]");
    let error = render("{% set ns = namespace(ids=[]) %}{% set x = ns.ids.pop(0) %}").unwrap_err();
    assert!(error.to_string().contains("out of range"), "{error}");
}

#[test]
fn a_change_of_case_prints_a_list_as_python_does() {
    assert_eq!(render("{{ ['a', none] | upper }}{{ ['B'] | lower }}").unwrap(), "['A', NONE]['b']");
}
