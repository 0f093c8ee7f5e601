//! What could make an answer wrong is said once, on stderr.

use crate::gguf::int;
use crate::models::model;
use crate::program::Fixture;

const COMMANDS: [&str; 6] = [
    "run hi -n 1",
    "chat",
    "inspect",
    "logits out.npy --tokens 1",
    "perplexity text",
    "bench -p 0 -n 1 --runs 1 --memory 64M,65M",
];

fn warnings(fixture: &Fixture, line: &str) -> Vec<String> {
    std::fs::write(fixture.path("text"), "x".repeat(513)).unwrap();
    let said = fixture.stderr(line);
    assert!(!said.contains(|c: char| c.is_control() && c != '\n'), "{said:?}");
    let about_the_model =
        |line: &&str| line.starts_with("warning: ") && !line.contains("direct I/O");
    said.lines().filter(about_the_model).map(Into::into).collect()
}

#[test]
fn unknown_keys_and_unused_ids_are_named_as_text() {
    let mut file = model("llama");
    file.set("llama.new\x1b[2J\nwarning: idea", int(1));
    file.set("tokenizer.ggml.odd\x07\nwarning: ", int(1));
    file.set("tokenizer.ggml.padding_token_id", int(4_294_967_295));
    let fixture = Fixture::new(&file);
    let causes = [r"llama.new\u{1b}[2J\n", r"odd\u{7}\n", "padding_token_id is 4294967295"];
    for (line, causes) in
        COMMANDS.map(|line| (line, &causes[..])).into_iter().chain([("tokenize", &causes[1..])])
    {
        let said = warnings(&fixture, line);
        assert_eq!(said.len(), causes.len(), "{line}: {said:?}");
        assert!(
            said.iter().zip(causes).all(|(warning, cause)| warning.contains(cause)),
            "{said:?}"
        );
    }
    assert_eq!(fixture.json("inspect")["warnings"].as_array().unwrap().len(), 3);
}

#[test]
fn a_context_above_the_trained_one_is_named() {
    let fixture = Fixture::new(&model("llama"));
    for line in COMMANDS {
        assert_eq!(warnings(&fixture, line), [""; 0], "{line}");
        let said = warnings(&fixture, &format!("{line} --ctx 513"));
        assert!(
            said.len() == 1 && said[0].contains("513 tokens, but the model was trained for 512")
        );
    }
}

#[test]
fn the_library_has_the_commands_warnings() {
    let mut file = model("llama");
    file.set("llama.new_idea", int(1));
    let (fixture, mut options) = (Fixture::new(&file), nibmul::Options::default());
    options.context = Some(513);
    let session = nibmul::Session::open(&fixture.model, &options).unwrap();
    assert_eq!(session.warnings().len(), 2);
    let with_flags = session.warnings().iter().map(|it| it.replace("`Options::context`", "--ctx"));
    assert_eq!(
        fixture.json("inspect -c 513")["warnings"],
        serde_json::Value::from_iter(with_flags)
    );
}
