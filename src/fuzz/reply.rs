//! The parser of reasoning and tool calls.
//!
//! The input's first four bytes choose the formats, the mode and the size of the tokens. The rest
//! is the reply, in which a byte that is not UTF-8 stands for one of the formats' tags.

use std::path::Path;

use serde_json::json;

use crate::Result;
use crate::text::samples::SAMPLES;
use crate::text::table::{CALL_FORMATS, REASONING_FORMATS};
use crate::text::{CallReader, Parts, ReplyFormat, ReplyParser};

pub fn run(input: &[u8], _folder: &Path) -> Result<()> {
    let Some((&[reasoning, calls, mode, cut], reply)) = input.split_first_chunk() else {
        return Ok(());
    };
    let reasoning = &REASONING_FORMATS[usize::from(reasoning) % REASONING_FORMATS.len()];
    let calls = &CALL_FORMATS[usize::from(calls) % CALL_FORMATS.len()];
    let tags = ReplyFormat { reasoning, reasons: true, calls: Some(calls) }.tags();
    let mut text = String::new();
    for chunk in reply.utf8_chunks() {
        text += chunk.valid();
        text.extend(chunk.invalid().iter().map(|&byte| tags[usize::from(byte) % tags.len()]));
    }

    let properties = json!({"s": {"type": "string"}, "e": {"type": ["string", "array", "null"]}});
    let functions =
        [json!({"name": "f", "parameters": {"properties": properties}}), json!({"name": "g"})];
    let prefill = if mode & 16 == 0 { 0 } else { text.floor_char_boundary(cut.into()) };
    let (begun, text) = text.split_at(prefill);
    let parse = |token_bytes: usize| {
        let parser = match mode & 3 {
            0 => ReplyParser::after("", reasoning),
            1 => ReplyParser::after(reasoning.open, reasoning),
            2 => ReplyParser::inline(reasoning),
            _ => ReplyParser::plain(),
        };
        let reader = (mode & 4 == 0).then(|| CallReader::new(calls, functions.iter()));
        let parser = parser.with_calls(reader);
        let parser = if mode & 8 == 0 { parser } else { parser.with_one_call() };
        let (mut parser, mut parts, mut rest) = (parser.resume(begun), Parts::default(), text);
        while !rest.is_empty() {
            let token;
            (token, rest) = rest.split_at(rest.ceil_char_boundary(token_bytes));
            parser.push(token, &mut parts);
        }
        parser.finish(&mut parts);
        parts
    };
    let streamed = parse(1 + usize::from(cut % 8));
    assert_eq!(streamed, parse(usize::MAX), "the cuts changed the parts of {begun:?} + {text:?}");
    Ok(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let samples = SAMPLES.iter().map(|sample| {
        let ReplyFormat { reasoning, calls, .. } = ReplyFormat::of_template(sample.marks);
        let reasoning = REASONING_FORMATS.iter().position(|it| it.marks == reasoning.marks);
        let calls = CALL_FORMATS.iter().position(|it| it.marks == calls.unwrap().marks);
        let settings = [reasoning.unwrap() as u8, calls.unwrap() as u8, 0, 0];
        [&settings, sample.reasoning.as_bytes(), sample.calls.as_bytes()].concat()
    });
    let thoughts = REASONING_FORMATS.iter().zip(0..).map(|(format, index)| {
        let text = format!("{}Hm.{} Yes.", format.open, format.close);
        [&[index, 0, 0, 0], text.as_bytes()].concat()
    });
    samples.chain(thoughts).collect()
}
