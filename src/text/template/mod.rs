//! The model's own chat template, rendered as Jinja2 renders it under transformers.

mod compile;
mod limits;
mod print;
mod python;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::{panic, thread};

use minijinja::machinery::{Vm, make_string_output};
use minijinja::{AutoEscape, ErrorKind, Value};
use serde_json::json;

use self::limits::Limits;
use super::Tokenizer;
use crate::error::{Error, Result, excerpt};
use crate::gguf::Metadata;
use crate::setting::Setting;

/// Enough for the deepest nesting that the limits allow. Only the pages in use are resident.
const STACK_BYTES: usize = 64 << 20;
const THREAD_NAME: &str = "nibmul-template";

#[derive(Debug)]
pub struct ChatTemplate {
    source: Arc<str>,
    bos_token: String,
    eos_token: String,
}

impl ChatTemplate {
    pub const KEY: &str = "tokenizer.chat_template";
    /// Some files have a second template, for conversations with tools.
    pub const TOOL_USE_KEY: &str = "tokenizer.chat_template.tool_use";

    /// Nothing is parsed until [`Self::render`], so a broken template does not block raw prompts.
    pub fn new(metadata: &Metadata, key: &str, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let source = metadata.get::<&String>(key)?;
        let [bos_token, eos_token] = tokenizer.bos_and_eos_text();
        let source = source.filter(|source| !source.trim().is_empty());
        Ok(source.map(|source| Self { source: source.as_str().into(), bos_token, eos_token }))
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt for the assistant's next turn. Some templates begin it with BOS.
    ///
    /// The object `variables` holds `messages`, and may hold `tools` or anything else that the
    /// template reads. It may take the few megabytes that every budget allows, and some `spare` bytes.
    pub fn render(&self, variables: &mut serde_json::Value, spare: usize) -> Result<String> {
        for (name, default) in [
            ("bos_token", json!(self.bos_token)),
            ("eos_token", json!(self.eos_token)),
            ("add_generation_prompt", json!(true)),
            ("tools", json!(null)),
            ("documents", json!(null)),
        ] {
            if variables.get(name).is_none() {
                variables[name] = default;
            }
        }
        let (source, variables) = (self.source.clone(), Value::from_serialize(&*variables));
        let limits = Limits::for_input(&variables, spare);
        let time = limits.time_left();
        // A thread of its own gives the recursive parser a known stack, and lets the caller leave
        // a slow built-in filter behind. The thread then ends at its next look at the clock.
        let (sender, receiver) = mpsc::channel();
        silence_engine_panics();
        thread::Builder::new()
            .name(THREAD_NAME.into())
            .stack_size(STACK_BYTES)
            .spawn(move || sender.send(evaluate(&source, variables, limits)).ok())
            .map_err(Error::thread)?;
        let outcome = receiver.recv_timeout(time).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => Err(limits::too_slow()),
            RecvTimeoutError::Disconnected => Err(invalid("the template engine cannot run it")),
        });
        outcome.map_err(|error| Error::Template(describe(&error)))
    }
}

/// minijinja panics on some senseless templates, such as `1 is divisibleby 0`. That ends only its
/// thread and becomes an error, so it is not also printed. Other threads keep the hook they had.
fn silence_engine_panics() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            // A fuzzer must still hear of a panic in our own filters.
            let is_finding =
                cfg!(fuzzing) && info.location().is_some_and(|at| !at.file().contains("minijinja"));
            if is_finding || thread::current().name() != Some(THREAD_NAME) {
                earlier(info);
            }
        }));
    });
}

fn evaluate(source: &str, variables: Value, limits: Limits) -> Result<String, minijinja::Error> {
    let source = compile::prepare(source)?;
    let (most, mut environment) = (limits.text_bytes, python::environment());
    limits::impose(limits, &mut environment);
    let instructions = compile::instructions(&source)?;
    let (mut text, blocks) = (String::new(), BTreeMap::new());
    let output = &mut make_string_output(&mut text);
    Vm::new(&environment).eval(&instructions, variables, &blocks, output, AutoEscape::None)?;
    if text.len() > most { Err(limits::too_large()) } else { Ok(text) }
}

fn describe(error: &minijinja::Error) -> String {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), excerpt);
    if error.kind() == python::RAISED {
        return format!("the chat template refuses this conversation: {cause}");
    }
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    format!("the chat template failed{line}: {cause}; {} runs without it", Setting::RawPrompt)
}

fn invalid(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.into())
}
