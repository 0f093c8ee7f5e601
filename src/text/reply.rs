//! Taking an answer apart, as it streams, into reasoning, content and tool calls.

use super::calls::{self, Call, CallReader};

pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";
/// All the tags. A model may have a control token for one, which must then be spelled out.
pub const MARKUP: [&str; 5] = [THINK, END_THINK, calls::OPEN, calls::CLOSE, calls::OPEN_LIST];

/// What some text added to each part.
#[derive(Debug, Default, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    /// The model may still open its reasoning.
    Start,
    Reasoning,
    Content,
    /// What is held begins with a tag, of this length, that opens a call.
    Call(usize),
}

/// The parts are the same however the text is cut. White space beside a tag is dropped, and a call
/// that cannot be read becomes content.
#[derive(Debug)]
pub struct ReplyParser {
    place: Place,
    follows_tag: bool,
    held: String,
    calls: Option<CallReader>,
}

impl ReplyParser {
    /// Leaves all as content.
    pub fn plain() -> Self {
        Self { place: Place::Content, follows_tag: false, held: String::new(), calls: None }
    }

    /// Looks for reasoning, which the template may have opened at the end of `prompt`.
    pub fn after(prompt: &str) -> Self {
        let opened = opens_reasoning(prompt);
        let place = if opened { Place::Reasoning } else { Place::Start };
        Self { place, follows_tag: opened, ..Self::plain() }
    }

    pub fn with_calls(self, calls: Option<CallReader>) -> Self {
        Self { calls, ..self }
    }

    /// What it holds before any text has come.
    pub fn heap_bytes(&self) -> usize {
        self.calls.as_ref().map_or(0, CallReader::heap_bytes)
    }

    pub fn push(&mut self, text: &str, parts: &mut Parts) {
        self.held.push_str(text);
        while self.advance(parts, false) {}
    }

    /// Adds what was held back.
    pub fn finish(&mut self, parts: &mut Parts) {
        while self.advance(parts, true) {}
    }

    /// Passes on what is certain. Returns true if it came to another place.
    fn advance(&mut self, parts: &mut Parts, is_last: bool) -> bool {
        if self.follows_tag {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
            self.follows_tag = self.held.is_empty();
        }
        let start = self.held.trim_start();
        match self.place {
            Place::Start => match start.strip_prefix(THINK) {
                Some(rest) => self.leave_tag(rest.len(), Place::Reasoning),
                None if THINK.starts_with(start) && !is_last => return false,
                None => self.place = Place::Content,
            },
            Place::Reasoning => {
                if self.pass_until(&[END_THINK], &mut parts.reasoning, is_last).is_none() {
                    return false;
                }
                self.leave_tag(self.held.trim_start().len() - END_THINK.len(), Place::Content);
            }
            Place::Content => {
                let tags =
                    self.calls.as_ref().map_or(&[][..], |_| &[calls::OPEN, calls::OPEN_LIST]);
                let Some(tag) = self.pass_until(tags, &mut parts.content, is_last) else {
                    return false;
                };
                self.place = Place::Call(tag.len());
            }
            Place::Call(tag_len) => {
                // A string among the arguments may hold the closing tag, so each one is tried.
                let closed = |(_, rest): &(_, &str)| {
                    is_last || start[..start.len() - rest.len()].ends_with(calls::CLOSE)
                };
                let reader =
                    self.calls.as_ref().filter(|_| is_last || start.contains(calls::CLOSE));
                match reader.and_then(|reader| reader.read(&start[tag_len..])).filter(closed) {
                    Some((calls, rest)) => {
                        parts.calls.extend(calls);
                        self.leave_tag(rest.len(), Place::Content);
                    }
                    None if is_last => {
                        let opening = self.held.len() - start.len() + tag_len;
                        parts.content.extend(self.held.drain(..opening));
                        self.place = Place::Content;
                    }
                    None => return false,
                }
            }
        }
        true
    }

    fn leave_tag(&mut self, rest_len: usize, place: Place) {
        self.held.drain(..self.held.len() - rest_len);
        (self.place, self.follows_tag) = (place, true);
    }

    /// Moves to `part` all but a tag, or what may become one, and the white space before that.
    fn pass_until(
        &mut self,
        tags: &[&'static str],
        part: &mut String,
        is_last: bool,
    ) -> Option<&'static str> {
        let found = tags.iter().filter_map(|&tag| Some((self.held.find(tag)?, tag))).min();
        let unfinished = |&at: &usize| tags.iter().any(|tag| tag.starts_with(&self.held[at..]));
        let certain = match found {
            Some((at, _)) => self.held[..at].trim_end().len(),
            None if is_last || tags.is_empty() => self.held.len(),
            None => {
                let at = self.held.rfind('<').filter(unfinished).unwrap_or(self.held.len());
                self.held[..at].trim_end().len()
            }
        };
        part.extend(self.held.drain(..certain));
        found.map(|(_, tag)| tag)
    }
}

/// Whether the answer to `prompt` begins inside the reasoning.
pub fn opens_reasoning(prompt: &str) -> bool {
    prompt.trim_end().ends_with(THINK)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The reasoning, the content and the calls, which must not depend on the size of the pieces.
    fn parse(prompt: &str, text: &str) -> Value {
        let function =
            json!({"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}});
        let characters: Vec<_> = text.chars().collect();
        let in_pieces = |size: usize| {
            let reader = CallReader::new([&function].into_iter());
            let mut parser = ReplyParser::after(prompt).with_calls(Some(reader));
            let mut parts = Parts::default();
            characters
                .chunks(size)
                .for_each(|piece| parser.push(&String::from_iter(piece), &mut parts));
            parser.finish(&mut parts);
            parts
        };
        let parts = in_pieces(1);
        (2..=text.len()).for_each(|size| assert_eq!(in_pieces(size), parts, "in pieces of {size}"));
        json!([parts.reasoning, parts.content, Vec::from_iter(parts.calls.iter().map(Call::json))])
    }

    #[test]
    fn reasoning_is_kept_apart_whoever_opens_it() {
        let apart = json!(["é < b", "Yes. ", []]);
        assert_eq!(parse("", "\n<think>\né < b\n</think>\n\nYes. "), apart);
        assert_eq!(parse("<think>\n", "é < b\n</think>\n\nYes. "), apart);
        assert_eq!(parse("<think>\n", "cut </thi"), json!(["cut </thi", "", []]));
        for text in [" <thin", " a <think>b</think>", "<tool_cal"] {
            assert_eq!(parse("<think>\n\n</think>\n\n", text), json!(["", text, []]));
        }
    }

    #[test]
    fn calls_are_read_in_every_format() {
        let call = json!({"name": "f", "arguments": {"s": "12", "n": 12, "b": true}});
        let tags = "<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n\
                    <parameter=b>\nTrue\n</parameter>\n</function>";
        for text in [
            format!("<tool_call>\n{call}\n</tool_call>\n<tool_call>\n{call}\n</tool_call>"),
            format!("<tool_call>\n{tags}\n</tool_call>\n<tool_call>\n{tags}\n</tool_call>\n"),
            format!("<|tool_call|>[{call}, {call}]"),
            format!("<tool_call>[{call}, {call}]"),
            format!("<tool_call>[{call}}}, {call}\n}} }}]"),
            format!("<tool_call>{call}}}</tool_call><tool_call>{call}}}</tool_call>"),
        ] {
            let parts = parse("<think>", &format!("Hm.</think>Wait.\n\n{text}"));
            assert_eq!(parts, json!(["Hm.", "Wait.", [call, call]]), "{text}");
        }
        let tricky = json!({"name": "f", "arguments": {"s": "</tool_call>"}});
        assert_eq!(
            parse("", &format!("<tool_call>{tricky}</tool_call>")),
            json!(["", "", [tricky]])
        );
    }

    #[test]
    fn a_broken_call_is_content() {
        for text in ["a <tool_call>{\"name\": ", "<tool_call>7</tool_call> b", "<|tool_call|>[]"] {
            assert_eq!(parse("", text), json!(["", text, []]));
        }
    }
}
