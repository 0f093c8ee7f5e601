//! `chat`: a conversation in the terminal.

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;

use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::answer::{Persona, SamplingFlags};
use super::load::{self, Drafting, Load};
use super::output::{note, print};
use super::overlay::{Overlay, TemplateFlags};
use super::screen::Screen;
use crate::error::{Error, Result, fail};
use crate::generate::{ModelSpec, Penalties, Request, Session, Sharing, StopReason};
use crate::sys::Interrupt;
use crate::text::{Message, ReplyParser, decode_file};

const HELP: &str = "Ctrl-C stops an answer, /clear starts over, and /exit or Ctrl-D leaves. \
                    End a line with \\ to go on in the next.";

#[derive(Args)]
pub struct Chat {
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    persona: Persona,
    #[command(flatten)]
    template: TemplateFlags,
    /// The longest answer [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    drafting: Drafting,
}

impl Chat {
    pub fn execute(self) -> Result<()> {
        let mut options = self.load.options()?;
        self.drafting.apply(&mut options);
        options.sharing = Sharing::in_turn(1);
        let overlay = Overlay::new(&self.load, &self.template, &mut options)?;
        let path = self.load.resolve(|spec| {
            overlay.require_template(spec)?;
            load::check_fits(spec, &options)
        })?;
        let spec = ModelSpec::new(overlay.header(&path)?)?;
        overlay.require_template(&spec)?;
        let plan = load::plan(&spec, &options, None)?;
        overlay.warn(&spec, false);
        let penalties = self.sampling.penalties(&overlay.modelfile, &spec.penalties)?;
        let mut session = Session::load(spec, plan)?;
        let mut editor = DefaultEditor::new().map_err(input_error)?;
        if io::stdin().is_terminal() {
            note(HELP);
        }

        let mut messages = self.persona.opening(&overlay.modelfile);
        while let Some(text) = read_turn(&mut editor)? {
            match text.trim() {
                "" => {}
                "/exit" => break,
                "/clear" => messages = self.persona.opening(&overlay.modelfile),
                _ => {
                    messages.push(Message::user(text));
                    match self.answer(&mut session, &overlay, penalties, &messages) {
                        Ok(content) => messages.push(Message::assistant(content)),
                        Err(
                            error @ (Error::ContextExceeded { .. } | Error::BudgetTooSmall { .. }),
                        ) => {
                            messages.pop();
                            note(&format!("error: {error}; /clear starts over"));
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(())
    }

    /// Shows the next answer, and returns it without its reasoning.
    fn answer(
        &self,
        session: &mut Session,
        overlay: &Overlay,
        penalties: Penalties,
        messages: &[Message],
    ) -> Result<String> {
        let vocabulary = &session.engine.vocabulary;
        let text = vocabulary.chat_text(messages, self.persona.thinking())?;
        let prompt = vocabulary.chat_tokens(&text)?;
        let mut parser = ReplyParser::after(text.split().0, vocabulary.format.reasoning);
        let sampling = self.sampling.over(&overlay.modelfile, &session.request().sampling);
        let request = Request { sampling, max_tokens: self.max_tokens, ..Request::default() };
        let mut job = overlay.job(request, penalties, vocabulary);
        job.spelled.extend(&vocabulary.markup);

        let (mut screen, mut written) = (Screen::default(), Ok(()));
        let on_text = |text: &str| {
            written = screen.show(|parts| parser.push(text, parts));
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let interrupt = Interrupt::catch();
        let answer = session.answer(&prompt, job, on_text, || !interrupt.happened())?;
        written?;
        screen.show(|parts| parser.finish(parts))?;
        print("\n")?;
        if answer.stop_reason == StopReason::Context {
            note("the answer was cut off because the context is full: /clear, or raise --ctx");
        }
        Ok(screen.content)
    }
}

/// The user's next turn, or `None` when the input ends.
fn read_turn(editor: &mut DefaultEditor) -> Result<Option<String>> {
    let mut text = String::new();
    loop {
        match editor.readline(if text.is_empty() { "> " } else { ". " }) {
            // A piped file may begin with a byte-order mark.
            Ok(line) => match decode_file(line.into_bytes()) {
                Ok(line) => text += &line,
                Err(problem) => fail!(InvalidInput, "stdin: {problem}"),
            },
            Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
            Err(ReadlineError::Eof) => return Ok(Some(text).filter(|text| !text.is_empty())),
            Err(error) => return Err(input_error(error)),
        }
        if !text.ends_with('\\') {
            editor.add_history_entry(&text).map_err(input_error)?;
            return Ok(Some(text));
        }
        text.replace_range(text.len() - 1.., "\n");
    }
}

fn input_error(error: ReadlineError) -> Error {
    Error::Io { action: "read a line".into(), cause: io::Error::other(error) }
}
