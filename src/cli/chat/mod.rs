//! `chat`: a conversation in the terminal.

mod command;
mod file;
mod lines;
mod talk;

use std::io::ErrorKind;
use std::path::PathBuf;

use clap::Args;

use self::command::{Command, HELP};
use self::lines::Lines;
use self::talk::Talk;
use super::answer::{Persona, SamplingFlags};
use super::load::{self, Drafting, Load};
use super::output::note;
use super::overlay::{Overlay, TemplateFlags};
use crate::error::{Error, Result, excerpt};
use crate::generate::{ModelSpec, Plan, Request, Session, Sharing};
use crate::size::MIB;
use crate::text::ChatLog;

/// The most that a budget sets aside for long messages and for dropped turns.
const MOST_RESERVED: u64 = 64 * MIB;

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
        let mut talk = self.open()?;
        let mut lines = Lines::new(talk.longest_message())?;
        if lines.is_terminal() {
            note("Ctrl-C stops an answer, /bye or Ctrl-D leaves, and /help lists the rest.");
        }
        let mut last_file = None;
        while let Some(text) = lines.next()? {
            let outcome = match Command::parse(&text) {
                Command::Bye => break,
                command => self.obey(command, &mut talk, &mut last_file),
            };
            match outcome {
                Ok(()) => {}
                Err(error) if can_go_on_after(&error, lines.is_terminal()) => {
                    note(&format!("error: {error}"));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn open(&self) -> Result<Talk> {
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
        options.reserved =
            MOST_RESERVED.min(Plan::new(&spec, &options, None)?.share_of_spare() / 4);
        let plan = load::plan(&spec, &options, None)?;
        overlay.warn(&spec, false);
        let penalties = self.sampling.penalties(&overlay.modelfile, &spec.penalties)?;
        let sampling = self.sampling.over(&overlay.modelfile, &spec.sampling);
        Ok(Talk {
            log: ChatLog::new(self.persona.opening(&overlay.modelfile)),
            session: Session::load(spec, plan)?,
            request: Request { sampling, max_tokens: self.max_tokens, ..Request::default() },
            thinking: self.persona.thinking(),
            penalties,
            overlay,
            retries: 0,
            has_discarded: false,
        })
    }

    fn obey(
        &self,
        command: Command<'_>,
        talk: &mut Talk,
        last_file: &mut Option<PathBuf>,
    ) -> Result<()> {
        match command {
            Command::Nothing | Command::Bye => {}
            Command::Say(text) => talk.say(text)?,
            Command::Retry => talk.retry()?,
            Command::Help => note(HELP),
            Command::Mistake(problem) => note(&format!("error: {problem}")),
            Command::Clear => {
                talk.log.start_over(self.persona.opening(&talk.overlay.modelfile));
                // A bare /save must not put the new conversation in place of the old one.
                (*last_file, talk.has_discarded) = (None, false);
            }
            Command::SetSystem(text) => talk.log.set_system(text),
            Command::ShowSystem => match talk.log.system() {
                [] => note("there is no system message: /system TEXT sets one"),
                messages => messages.iter().for_each(|message| note(&message.content)),
            },
            Command::Save(name) => {
                let path = file::path(name, last_file.as_deref())?;
                file::save(&talk.log, &path)?;
                note(&format!("saved {} in {}", turns(talk.log.questions()), path.display()));
                *last_file = Some(path);
            }
            Command::Load(name) => {
                let path = file::path(name, last_file.as_deref())?;
                talk.log = file::load(&path, talk.room())?;
                (talk.retries, talk.has_discarded) = (0, false);
                note(&format!("loaded {} from {}", turns(talk.log.questions()), path.display()));
                if let Some(last) = talk.log.remembered().last() {
                    note(&format!("{}: {}", last.role, excerpt(&last.content)));
                }
                *last_file = Some(path);
            }
        }
        Ok(())
    }
}

/// Someone at a terminal can mend the cause, or at least save. A script goes on only after a
/// message that is too long, since after any other failure its later lines would mean something else.
fn can_go_on_after(error: &Error, is_terminal: bool) -> bool {
    match error {
        Error::ContextExceeded { .. } | Error::BudgetTooSmall { .. } => true,
        Error::Io { cause, .. } if cause.kind() == ErrorKind::BrokenPipe => false,
        _ => is_terminal,
    }
}

fn turns(count: usize) -> String {
    format!("{count} turn{}", if count == 1 { "" } else { "s" })
}
