//! The terms in which `table` describes a format. The parser and the grammars both follow them.

use super::table::{CALL_FORMATS, HERMES, REASONING_FORMATS, THINK, UNREAD_CALL_FORMATS};

/// How the model of one chat template writes its replies.
#[derive(Clone, Copy, Debug)]
pub struct ReplyFormat {
    pub reasoning: &'static ReasoningFormat,
    /// Whether the template shows that the model reasons.
    pub reasons: bool,
    /// `None` if the template has no tools, or has them in a format that is not in the table.
    pub calls: Option<&'static CallFormat>,
}

#[derive(Debug)]
pub struct ReasoningFormat {
    pub marks: &'static [&'static str],
    pub open: &'static str,
    pub close: &'static str,
    /// Added to a prompt, this turns the reasoning off where the template has no switch.
    pub empty: &'static str,
    /// Tags that are dropped from the content. A format that has any may also reason again later.
    pub strays: &'static [&'static str],
    /// The tags around content that follows reasoning, where they could also be ordinary text.
    pub wrapper: Option<[&'static str; 2]>,
    pub header: Option<Header>,
}

/// Where a reply is a series of messages, each one's header says what its body is.
#[derive(Debug)]
pub struct Header {
    pub opens: [&'static str; 2],
    pub close: &'static str,
    /// The header of reasoning has this.
    pub reasoning: &'static str,
    /// The header of a call has these two and then the name. A reply may begin with the first.
    pub recipient: [&'static str; 2],
    /// What begins each message after the first.
    pub next: &'static str,
    /// The usual header of the content.
    pub content: &'static str,
}

/// Of `opens` and `spellings`, a grammar forces the first, and the parser reads any.
#[derive(Debug)]
pub struct CallFormat {
    pub marks: &'static [&'static str],
    /// The tags around all the calls of a turn, if any. The model may forget them.
    pub section: [&'static str; 2],
    /// The tag that begins a call. A call with an empty one must come before any content.
    pub opens: &'static [&'static str],
    /// The rest of a call.
    pub spellings: &'static [&'static [Piece]],
    /// What separates two calls. `None` if the model was trained on one call a turn.
    pub between: Option<&'static str>,
}

/// One part of a call.
#[derive(Debug, PartialEq)]
pub enum Piece {
    Tag(&'static str),
    /// A tag that the model may forget.
    Optional(&'static str),
    /// A tag that the model may add, and that a grammar leaves out.
    Tolerated(&'static str),
    /// The function's name.
    Name,
    /// This prefix, the name, a colon and a number. All of it is the call's id.
    NumberedName(&'static str),
    /// Nine letters and digits, which the model makes up and which are not kept.
    Id,
    /// The arguments as a JSON object.
    Json,
    /// The arguments as JSON with bare keys, and with unescaped strings between two of this tag.
    Notation(&'static str),
    /// The arguments one by one, between tags.
    Parameters(Pairs),
    /// A JSON object with the `name`, and with the arguments under this key.
    Object(&'static str),
    /// All the calls of a turn, as a JSON list of objects with a `name` and `arguments`.
    List,
}

/// The tags of one argument. A string is written bare, and any other value as JSON.
#[derive(Debug, PartialEq)]
pub struct Pairs {
    pub key: [&'static str; 2],
    /// What opens a string. If other values open alike, the function's schema tells them apart.
    pub string: &'static str,
    pub json: &'static str,
    pub close: &'static str,
}

impl ReplyFormat {
    pub fn of_template(source: &str) -> Self {
        let has = |marks: &[&str]| marks.iter().all(|mark| source.contains(mark));
        let reasoning = REASONING_FORMATS.iter().find(|format| has(format.marks));
        let calls = CALL_FORMATS.iter().find(|format| has(format.marks));
        Self {
            reasoning: reasoning.unwrap_or(&THINK),
            reasons: reasoning.is_some() || source.contains("enable_thinking"),
            calls: calls.filter(|_| !UNREAD_CALL_FORMATS.into_iter().any(has)),
        }
    }

    /// Every tag. A model may have a control token for a tag or for a part of one.
    pub fn tags(&self) -> Vec<&'static str> {
        let (reasoning, calls) = (self.reasoning, self.calls.unwrap_or(&HERMES));
        let mut tags = vec![reasoning.open, reasoning.close];
        tags.extend(reasoning.strays);
        tags.extend(reasoning.header.iter().flat_map(|header| header.opens));
        tags.extend(calls.section.iter().chain(calls.opens));
        for piece in calls.spellings.iter().copied().flatten() {
            match piece {
                Piece::Tag(tag)
                | Piece::Optional(tag)
                | Piece::Tolerated(tag)
                | Piece::Notation(tag) => tags.push(tag),
                Piece::Parameters(Pairs { key, string, json, close }) => {
                    tags.extend(key.iter().chain([string, json, close]));
                }
                _ => {}
            }
        }
        tags
    }
}

impl ReasoningFormat {
    /// Whether the answer to `prompt` begins inside the reasoning.
    pub fn is_opened_by(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.open.trim())
    }

    /// Whether `prompt` ends with the reasoning already over.
    pub fn is_closed_by(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.close)
    }

    /// Whether it is `<think>` and `</think>`, which readers know.
    pub fn is_think(&self) -> bool {
        self.close == THINK.close
    }
}
