//! The examples that end each page of `--help`.

use clap::Command;

/// A command's page has all that call it, and the program's has the first few.
const EXAMPLES: [&str; 27] = [
    r#"nibmul run hf:ibm-granite/granite-3.1-1b-a400m-instruct --memory 384M "Hello, who are you?""#,
    "nibmul inspect model.gguf --memory 1G --ctx 2048",
    "nibmul chat model.gguf --memory 1G",
    r#"nibmul run model.gguf --raw "Once upon a time" -n 100 --temp 0"#,
    r#"nibmul run model.gguf --system "Summarise this." --json < article.txt"#,
    r#"nibmul run model.gguf -f - "What is wrong here?" < error.log"#,
    r#"nibmul run model.gguf --json-schema-file person.json "Invent a person.""#,
    r#"nibmul chat ollama:qwen3:4b --system "Be brief." --think off"#,
    "nibmul serve model.gguf --memory 1G --parallel 2 --port 8080",
    "nibmul bench model.gguf --memory none,512M,256M --cold --plot budgets.svg",
    "nibmul bench model.gguf -p 512 -n 128 --against llama-bench",
    "nibmul inspect model.gguf --json",
    "nibmul pull hf:ibm-granite/granite-3.1-1b-a400m-instruct",
    "nibmul pull hf:HuggingFaceTB/SmolLM2-135M-Instruct:q8_0",
    "nibmul list",
    "nibmul list --json",
    "nibmul rm hf:ibm-granite/granite-3.1-1b-a400m-instruct --keep-conversion",
    "nibmul rm hf:HuggingFaceTB/SmolLM2-135M-Instruct:q8_0",
    "nibmul rm hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "nibmul convert safetensors-folder model.gguf",
    "nibmul convert model-f16.gguf model-q8.gguf --type q8_0",
    "nibmul tokenize model.gguf < prompt.txt",
    "nibmul logits model.gguf logits.npy --tokens 1,2,3",
    "nibmul perplexity model.gguf book.txt --chunks 8",
    "nibmul completions bash > ~/.local/share/bash-completion/completions/nibmul",
    "nibmul completions zsh > ~/.zfunc/_nibmul",
    "nibmul completions fish > ~/.config/fish/completions/nibmul.fish",
];
const ON_FIRST_PAGE: usize = 3;

pub fn add_to(program: Command) -> Command {
    let section = |lines: &[&str]| format!("Examples:\n  {}", lines.join("\n  "));
    program.after_help(section(&EXAMPLES[..ON_FIRST_PAGE])).mut_subcommands(|command| {
        match &calls_of(&command)[..] {
            [] => command,
            lines => command.after_help(section(lines)),
        }
    })
}

fn calls_of(command: &Command) -> Vec<&'static str> {
    EXAMPLES.into_iter().filter(|line| line.split(' ').nth(1) == Some(command.get_name())).collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Arguments;

    /// The arguments that a shell would pass.
    fn words(line: &str) -> Vec<&str> {
        let pieces = line.split(['<', '>']).next().unwrap().split('"').enumerate();
        let split = |(index, piece)| match index % 2 {
            0 => str::split_whitespace(piece).collect(),
            _ => vec![piece],
        };
        pieces.flat_map(split).collect()
    }

    #[test]
    fn every_command_shows_examples_that_are_valid_calls() {
        let program = add_to(Arguments::command());
        for command in program.get_subcommands().filter(|command| !command.is_hide_set()) {
            let (help, calls) = (command.clone().render_help().to_string(), calls_of(command));
            assert!(!calls.is_empty(), "{command} has no example");
            for line in calls {
                assert!(help.contains(line), "{help}");
                program.clone().try_get_matches_from(words(line)).expect(line);
            }
        }
    }
}
