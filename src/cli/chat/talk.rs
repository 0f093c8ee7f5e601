//! Answering the next turn, within the context and the budget.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::turns;
use crate::cli::output::{note, print};
use crate::cli::overlay::Overlay;
use crate::cli::screen::Screen;
use crate::error::{Error, Result};
use crate::generate::{BYTES_TO_RENDER, ChatPrompt, Job, Penalties, Request, Session, StopReason};
use crate::sys::Interrupt;
use crate::text::{ChatLog, Message, ReplyParser, Thinking};

/// Dropped turns are kept for `/save` in this share of the room for text. That is half of what
/// `/load` takes, so a chat loads under the budget that it was saved under.
const DROPPED_SHARE: u64 = 16;

pub struct Talk {
    pub log: ChatLog,
    pub session: Session,
    pub overlay: Overlay,
    pub request: Request,
    pub penalties: Penalties,
    pub thinking: Option<Thinking>,
    /// Of the last message. Each moves the seed on, or a fixed one would repeat the answer.
    pub retries: u64,
    /// Whether the user has been told that dropped turns no longer fit in memory.
    pub has_discarded: bool,
}

/// A prompt, and how many more of the oldest turns it leaves out than the log does.
struct Fitted {
    text: ChatPrompt,
    tokens: Vec<u32>,
    skipped: usize,
}

impl Talk {
    /// The memory that a budget leaves for text.
    pub fn room(&self) -> Option<u64> {
        self.session.engine.plan.room().map(|room| room.bytes)
    }

    /// A longer one could not be put into a prompt.
    pub fn longest_message(&self) -> Option<u64> {
        self.room().map(|bytes| bytes / BYTES_TO_RENDER)
    }

    pub fn say(&mut self, text: &str) -> Result<()> {
        self.retries = 0;
        self.log.push(Message::user(text));
        self.answer().inspect_err(|_| self.log.take_question())
    }

    pub fn retry(&mut self) -> Result<()> {
        let Some(earlier) = self.log.take_answer() else {
            note("error: there is no answer to retry yet");
            return Ok(());
        };
        self.retries += 1;
        self.answer().inspect_err(|_| self.log.push(earlier))
    }

    /// Shows the answer to the last message, and logs it without its reasoning. On an error, the log
    /// is as it was.
    fn answer(&mut self) -> Result<()> {
        let interrupt = Interrupt::catch();
        self.leave_room_for_log();
        let context = self.session.engine.plan.workload.context;
        let mut prompt = match self.prompt(0, context) {
            Err(Error::ContextExceeded { .. } | Error::BudgetTooSmall { .. }) => self.shortened(),
            whole => whole,
        }?;
        let format = self.session.engine.vocabulary.format.reasoning;
        let mut parser = ReplyParser::after(prompt.text.split().0, format);
        let (mut screen, mut begun) = (Screen::default(), Vec::new());
        let ending = loop {
            // An answer that the old turns leave less than half of the context goes on without them.
            let is_cramped = begun.is_empty() && 2 * prompt.tokens.len() > context;
            let may_go_on = is_cramped && prompt.skipped < self.log.droppable_turns();
            prompt.tokens.extend(&begun);
            let (job, mut written) = (self.job(begun, may_go_on), Ok(()));
            let on_text = |text: &str| {
                written = screen.show(|parts| parser.push(text, parts));
                if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            };
            let answer =
                self.session.answer(&prompt.tokens, job, on_text, || !interrupt.happened())?;
            written?;
            if answer.stop_reason != StopReason::Context || !may_go_on {
                break answer.stop_reason;
            }
            begun = answer.tokens;
            match self.shortened() {
                Ok(shorter) if shorter.tokens.len() + begun.len() <= context => prompt = shorter,
                _ => break StopReason::Context,
            }
        };
        screen.show(|parts| parser.finish(parts))?;
        print("\n")?;
        self.drop_turns(prompt.skipped);
        self.log.push(Message::assistant(screen.content));
        if ending == StopReason::Context {
            note("the answer was cut off because the context is full: raise --ctx");
        }
        Ok(())
    }

    /// The job of an answer that has `begun` with some tokens.
    fn job(&self, begun: Vec<u32>, may_go_on: bool) -> Job {
        let vocabulary = &self.session.engine.vocabulary;
        let mut job = self.overlay.job(self.request.clone(), self.penalties, vocabulary);
        let Request { sampling, max_tokens, .. } = &mut job.request;
        sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(self.retries));
        *max_tokens = max_tokens.map(|most| most - begun.len());
        job.spelled.extend(&vocabulary.markup);
        Job { begun, may_go_on, ..job }
    }

    /// The prompt without so many more turns, if it has at most `most` tokens.
    fn prompt(&self, skipped: usize, most: usize) -> Result<Fitted> {
        let vocabulary = &self.session.engine.vocabulary;
        let text = vocabulary.chat_text(self.log.without_turns(skipped), self.thinking)?;
        let tokens = vocabulary.chat_tokens(&text)?;
        if tokens.len() > most {
            return Err(Error::ContextExceeded { tokens: tokens.len(), context: most });
        }
        Ok(Fitted { text, tokens, skipped })
    }

    /// The prompt with the turns that fit in half of the context. Dropping a turn costs a new
    /// prefill of all that is left, so it pays to drop many at once.
    fn shortened(&self) -> Result<Fitted> {
        let context = self.session.engine.plan.workload.context;
        let counts = Vec::from_iter(0..self.log.droppable_turns());
        self.prompt(counts.partition_point(|&n| self.prompt(n, context / 2).is_err()), context)
    }

    fn drop_turns(&mut self, count: usize) {
        if count == 0 {
            return;
        }
        self.log.drop_turns(count);
        note(&format!(
            "the context is full, so the model has forgotten the oldest {}: --ctx gives it more",
            turns(count)
        ));
        let most = self.room().map_or(usize::MAX, |bytes| (bytes / DROPPED_SHARE) as usize);
        if self.log.discard_dropped(most) && !std::mem::replace(&mut self.has_discarded, true) {
            note("--memory has no room for all the forgotten turns, so /save will lack the oldest");
        }
    }

    /// Takes what the log holds out of the room that the template and the tokenizer may use.
    fn leave_room_for_log(&mut self) {
        let (engine, held) = (&mut self.session.engine, self.log.bytes() as u64);
        let vocabulary = Arc::get_mut(&mut engine.vocabulary).expect("only a server shares it");
        vocabulary.room = engine.plan.room();
        vocabulary.room.iter_mut().for_each(|room| room.bytes = room.bytes.saturating_sub(held));
    }
}
