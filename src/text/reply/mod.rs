//! Taking an answer apart, as it streams, into reasoning, content and tool calls.

mod arguments;
mod calls;
mod cursor;
pub mod format;
#[cfg(any(test, fuzzing))]
pub mod samples;
pub mod table;
#[cfg(test)]
mod tests;
mod write;

pub use self::calls::{Call, CallReader};
use self::cursor::{Cursor, Miss, Read};
use self::format::{Header, ReasoningFormat};

/// Text that runs on for longer with no end of the header is no header.
const MAX_HEADER_BYTES: usize = 256;

/// What some text added to each part.
#[derive(Debug, Default, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    /// No text has come, so the model may still open its reasoning.
    Start,
    Reasoning,
    Content,
}

/// What a run of tags means.
enum Markup {
    Enter(Place),
    Calls(Vec<Call>),
    Wrapper,
}

/// The parts are the same however the text is cut. White space beside a tag is dropped, and a call
/// that cannot be read stays text.
#[derive(Debug)]
pub struct ReplyParser {
    reasoning: Option<&'static ReasoningFormat>,
    /// Whether the reasoning goes into the content, between its tags.
    is_inline: bool,
    calls: Option<CallReader>,
    place: Place,
    follows_tag: bool,
    /// For the content and the reasoning, what goes before more text: nothing until there is some,
    /// and then a line break if the model has left that part.
    gaps: [Option<&'static str>; 2],
    held: String,
    /// The bytes at the start of `held` that were in the prompt, and so are not shown.
    unshown: usize,
    /// Whether the content began with its format's wrapper.
    is_wrapped: bool,
    /// The calls that may still come. Nothing after the last one counts.
    calls_left: usize,
}

impl ReplyParser {
    /// Leaves all as content.
    pub fn plain() -> Self {
        Self {
            reasoning: None,
            is_inline: false,
            calls: None,
            place: Place::Start,
            follows_tag: false,
            gaps: [None; 2],
            held: String::new(),
            unshown: 0,
            is_wrapped: false,
            calls_left: usize::MAX,
        }
    }

    /// Looks for reasoning, which the template may have opened at the end of `prompt`.
    pub fn after(prompt: &str, format: &'static ReasoningFormat) -> Self {
        let opened = format.is_opened_by(prompt);
        let place = if opened { Place::Reasoning } else { Place::Start };
        Self { reasoning: Some(format), place, follows_tag: opened, ..Self::plain() }
    }

    /// Leaves the reasoning in the content.
    pub fn inline(format: &'static ReasoningFormat) -> Self {
        // Headers must still be read, since they also mark the content and the calls.
        Self {
            reasoning: format.header.as_ref().and(Some(format)),
            is_inline: true,
            ..Self::plain()
        }
    }

    pub fn with_calls(self, calls: Option<CallReader>) -> Self {
        Self { calls, ..self }
    }

    /// Ends the answer with its first call.
    pub fn with_one_call(self) -> Self {
        Self { calls_left: 1, ..self }
    }

    /// Goes on with an answer that the prompt has `begun`, without showing that again.
    pub fn resume(mut self, begun: &str) -> Self {
        self.push(begun, &mut Parts::default());
        Self { unshown: self.held.len(), ..self }
    }

    pub fn is_in_reasoning(&self) -> bool {
        self.place == Place::Reasoning
    }

    /// What it holds before any text has come.
    pub fn heap_bytes(&self) -> usize {
        self.calls.as_ref().map_or(0, CallReader::heap_bytes)
    }

    pub fn push(&mut self, text: &str, parts: &mut Parts) {
        self.held.push_str(text);
        self.advance(parts, false);
    }

    /// Adds what was held back.
    pub fn finish(&mut self, parts: &mut Parts) {
        self.advance(parts, true);
    }

    /// Passes on all but what may yet become markup, and the white space before that.
    fn advance(&mut self, parts: &mut Parts, is_last: bool) {
        let mut held = std::mem::take(&mut self.held);
        let mut rest = held.as_str();
        while !rest.is_empty() {
            let mut cursor = Cursor { rest: rest.trim_start(), is_last };
            let text_len = match cursor.rest.chars().next() {
                _ if self.calls_left == 0 => {
                    rest = "";
                    break;
                }
                _ if !self.expects_markup() => rest.len(),
                None if is_last => rest.len(),
                None => break,
                Some(first) => match cursor.attempt(|cursor| self.markup(cursor)) {
                    Ok(Some(markup)) => {
                        self.apply(markup, parts);
                        rest = cursor.rest;
                        continue;
                    }
                    Ok(None) => rest.len() - cursor.rest.len() + first.len_utf8(),
                    Err(_) => break,
                },
            };
            let unshown = self.unshown.saturating_sub(held.len() - rest.len());
            self.add_text(&rest[unshown.min(text_len)..text_len], parts);
            rest = &rest[text_len..];
        }
        self.unshown = self.unshown.saturating_sub(held.len() - rest.len());
        held.drain(..held.len() - rest.len());
        self.held = held;
    }

    fn expects_markup(&self) -> bool {
        let has_tags = |format: &ReasoningFormat| {
            self.place != Place::Content || !format.strays.is_empty() || format.wrapper.is_some()
        };
        self.calls.is_some() || self.reasoning.is_some_and(has_tags)
    }

    fn add_text(&mut self, text: &str, parts: &mut Parts) {
        let text = if self.follows_tag { text.trim_start() } else { text };
        if text.is_empty() {
            return;
        }
        let is_reasoning = self.place == Place::Reasoning;
        let part =
            if is_reasoning && !self.is_inline { &mut parts.reasoning } else { &mut parts.content };
        part.extend([self.gaps[usize::from(is_reasoning)].replace("").unwrap_or_default(), text]);
        self.follows_tag = false;
        if self.place == Place::Start {
            self.place = Place::Content;
        }
    }

    fn apply(&mut self, markup: Markup, parts: &mut Parts) {
        let place = match markup {
            Markup::Enter(place) => {
                self.gaps = self.gaps.map(|gap| gap.and(Some("\n")));
                place
            }
            Markup::Calls(calls) => {
                let count = calls.len().min(self.calls_left);
                self.calls_left -= count;
                parts.calls.extend(calls.into_iter().take(count));
                Place::Content
            }
            Markup::Wrapper => {
                self.is_wrapped = true;
                Place::Content
            }
        };
        if let Some(format) = self.reasoning.filter(|_| self.is_inline) {
            match [self.place, place].map(|place| place == Place::Reasoning) {
                [false, true] => parts.content += format.open,
                [true, false] => parts.content += format.close,
                _ => {}
            }
        }
        (self.place, self.follows_tag) = (place, true);
    }

    /// Reads the markup at `cursor`, which is not at the end.
    fn markup(&self, cursor: &mut Cursor<'_>) -> Read<Markup> {
        if let Some(calls) = cursor.attempt(|cursor| self.read_calls(cursor))? {
            return Ok(Markup::Calls(calls));
        }
        let format = self.reasoning.ok_or(Miss::Mismatch)?;
        if let Some(header) = &format.header
            && let Some(markup) = cursor.attempt(|cursor| self.read_header(cursor, header))?
        {
            return Ok(markup);
        }
        if self.place == Place::Reasoning {
            return cursor.tag(format.close).map(|()| Markup::Enter(Place::Content));
        }
        if (self.place == Place::Start || !format.strays.is_empty()) && cursor.eat(format.open)? {
            return Ok(Markup::Enter(Place::Reasoning));
        }
        if let Some([open, close]) = format.wrapper {
            let follows_reasoning = self.follows_tag && self.gaps[0].is_none();
            if follows_reasoning && cursor.eat(open)?
                || self.is_wrapped && cursor.ends_with(close)?
            {
                return Ok(Markup::Wrapper);
            }
        }
        for stray in format.strays {
            if cursor.eat(stray)? {
                return Ok(Markup::Enter(Place::Content));
            }
        }
        Err(Miss::Mismatch)
    }

    fn read_calls(&self, cursor: &mut Cursor<'_>) -> Read<Vec<Call>> {
        let reader = self.calls.as_ref().ok_or(Miss::Mismatch)?;
        let [content, _] = self.gaps;
        let mut calls = reader.read(cursor, self.place != Place::Reasoning && content.is_none())?;
        // Calls within the reasoning are only drafts, unless the model ends its turn with them.
        let close = self.reasoning.map_or("", |format| format.close);
        while self.place == Place::Reasoning && !cursor.is_at_end()? && !cursor.ends_with(close)? {
            calls.extend(reader.read(cursor, false)?);
        }
        Ok(calls)
    }

    /// Reads a message's header, and also its body if that is a call.
    fn read_header(&self, cursor: &mut Cursor<'_>, header: &Header) -> Read<Markup> {
        let [to, namespace] = header.recipient;
        let is_tagged = cursor.sees(header.opens[0])? || cursor.sees(header.opens[1])?;
        if !(is_tagged || self.place == Place::Start && cursor.sees(to)?) {
            return Err(Miss::Mismatch);
        }
        let window = &cursor.rest[..cursor.rest.floor_char_boundary(MAX_HEADER_BYTES)];
        let Some((text, _)) = window.split_once(header.close) else {
            if window.len() < cursor.rest.len() || cursor.is_last && !is_tagged {
                return Err(Miss::Mismatch);
            }
            // A header that the limit on tokens cut off is dropped.
            cursor.rest = "";
            return if cursor.is_last {
                Ok(Markup::Enter(self.place))
            } else {
                Err(Miss::Unfinished)
            };
        };
        cursor.through(header.close)?;
        let name = text.split(to).find_map(|after| after.strip_prefix(namespace));
        if let Some(name) = name.and_then(|name| name.split([' ', '\n', '<']).next())
            && self.calls.is_some()
            && let Some(arguments) = cursor.attempt(arguments::json)?
        {
            return Ok(Markup::Calls(vec![Call { name: name.into(), arguments, id: None }]));
        }
        let is_reasoning = text.contains(header.reasoning);
        Ok(Markup::Enter(if is_reasoning { Place::Reasoning } else { Place::Content }))
    }
}
