//! A conversation that outlasts the context, and the file that it is saved as.

use std::borrow::Cow;
use std::io::{self, Write};

use serde::Deserialize;
use serde_json::json;

use super::Message;
use crate::error::excerpt;

const FORMAT: &str = "nibmul chat";
/// Every later release must open every earlier version. A new field needs no new version, unless
/// a release that ignores it would answer differently.
const VERSION: u64 = 1;
/// What a message takes besides its text, in the list and in the allocator.
const MESSAGE_BYTES: usize = 160;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChatLog {
    /// The system messages at the start, which are never dropped.
    system: Vec<Message>,
    turns: Vec<Message>,
    /// How many of the first `turns` the model no longer sees.
    dropped: usize,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Header {
    format: String,
    version: u64,
}

#[derive(Deserialize)]
struct Body<'a> {
    #[serde(default)]
    dropped: usize,
    #[serde(borrow)]
    messages: Vec<Saved<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and a content")]
struct Saved<'a> {
    role: Role,
    #[serde(borrow)]
    content: Cow<'a, str>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    User,
    Assistant,
}

fn bytes_of(message: &Message) -> usize {
    MESSAGE_BYTES + message.content.len()
}

impl ChatLog {
    /// How much of a file [`Self::is_start_of_file`] needs.
    pub const START_BYTES: usize = 256;

    pub fn new(mut messages: Vec<Message>) -> Self {
        let count = messages.iter().take_while(|message| message.role == "system").count();
        let system = messages.drain(..count).collect();
        Self { system, turns: messages, dropped: 0 }
    }

    /// Reads a saved chat. The error is a clause that follows the file's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let foreign = |why: String| format!("it is not a chat that /save wrote: {}", excerpt(why));
        let damaged = |error| format!("the chat is damaged: {}", excerpt(error));
        // The version comes first, because a later one may have another body.
        let Header { format, version } = serde_json::from_str(text).map_err(|error| {
            let start = &text.as_bytes()[..text.len().min(Self::START_BYTES)];
            if Self::is_start_of_file(start) { damaged(error) } else { foreign(error.to_string()) }
        })?;
        if format != FORMAT {
            return Err(foreign(format!("its format is {format:?}")));
        }
        if version != VERSION {
            return Err(format!(
                "the chat has version {version}, and this nibmul reads only {VERSION}: update nibmul"
            ));
        }
        let Body { dropped, messages } = serde_json::from_str(text).map_err(damaged)?;
        let message = |Saved { role, content }| match role {
            Role::System => Message::system(content),
            Role::User => Message::user(content),
            Role::Assistant => Message::assistant(content),
        };
        let log = Self { dropped, ..Self::new(messages.into_iter().map(message).collect()) };
        if dropped > 0 && log.turns.get(dropped).is_none_or(|first| first.role != "user") {
            return Err(format!(
                "the chat is damaged: \"dropped\" is {dropped}, and no message of the user follows \
                 so many; set it to 0"
            ));
        }
        Ok(log)
    }

    /// Writes one message to a line, so that the file is easy to read and to edit.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let (format, dropped) = (json!(FORMAT), self.dropped);
        write!(out, r#"{{"format": {format}, "version": {VERSION}, "dropped": {dropped}, "#)?;
        write!(out, r#""messages": ["#)?;
        for (index, message) in self.system.iter().chain(&self.turns).enumerate() {
            out.write_all(if index == 0 { b"\n  " } else { b",\n  " })?;
            serde_json::to_writer(&mut *out, message)?;
        }
        out.write_all(b"\n]}\n")
    }

    /// Whether a file that begins so is a saved chat, in UTF-8 or UTF-16.
    pub fn is_start_of_file(bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes).replace(['\0', '\u{feff}', '\u{fffd}'], "");
        text.trim_start().starts_with('{') && text.contains(&format!("{FORMAT:?}"))
    }

    /// The messages that the model sees.
    pub fn remembered(&self) -> impl Iterator<Item = &Message> {
        self.without_turns(0)
    }

    /// Those that it would see if so many more turns were dropped.
    pub fn without_turns(&self, count: usize) -> impl Iterator<Item = &Message> {
        self.system.iter().chain(&self.turns[self.start_after(count)..])
    }

    /// Where each turn begins that the model sees. All but the first begin with a question.
    fn starts(&self) -> impl Iterator<Item = usize> {
        let later = self.dropped + 1..self.turns.len();
        [self.dropped].into_iter().chain(later.filter(|&at| self.turns[at].role == "user"))
    }

    fn start_after(&self, count: usize) -> usize {
        self.starts().nth(count).expect("the last turn is never dropped")
    }

    pub fn droppable_turns(&self) -> usize {
        self.starts().count() - 1
    }

    pub fn drop_turns(&mut self, count: usize) {
        self.dropped = self.start_after(count);
    }

    /// Begins again with the turns of an `opening`, and with the present system message.
    pub fn start_over(&mut self, opening: Vec<Message>) {
        *self = Self { system: std::mem::take(&mut self.system), ..Self::new(opening) };
    }

    pub fn system(&self) -> &[Message] {
        &self.system
    }

    /// An empty text leaves no system message.
    pub fn set_system(&mut self, text: &str) {
        self.system = Vec::from_iter((!text.is_empty()).then(|| Message::system(text)));
    }

    /// The questions that the user has asked, dropped or not.
    pub fn questions(&self) -> usize {
        self.turns.iter().filter(|message| message.role == "user").count()
    }

    pub fn push(&mut self, message: Message) {
        self.turns.push(message);
    }

    /// Takes back the last message, if it is an answer to a question that the model still sees.
    pub fn take_answer(&mut self) -> Option<Message> {
        let [.., question, answer] = &self.turns[self.dropped..] else { return None };
        let is_answer = question.role == "user" && answer.role == "assistant";
        self.turns.pop_if(|_| is_answer)
    }

    /// Takes back a question that got no answer.
    pub fn take_question(&mut self) {
        self.turns.pop();
    }

    /// The memory that its messages take.
    pub fn bytes(&self) -> usize {
        self.system.iter().chain(&self.turns).map(bytes_of).sum()
    }

    /// Frees the oldest of the dropped turns until those take at most `most` bytes, and returns
    /// whether it freed any.
    pub fn discard_dropped(&mut self, most: usize) -> bool {
        let mut bytes: usize = self.turns[..self.dropped].iter().map(bytes_of).sum();
        let mut count = 0;
        while count < self.dropped
            && (bytes > most || count > 0 && self.turns[count].role != "user")
        {
            bytes -= bytes_of(&self.turns[count]);
            count += 1;
        }
        self.turns.drain(..count);
        self.dropped -= count;
        count > 0
    }
}
