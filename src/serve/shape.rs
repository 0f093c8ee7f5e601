//! The grammar of an answer that must be JSON or call tools, in the model's own format.

use serde_json::{Value, json};

use super::failure::Result;
use super::lark::{Lark, Source, quote};
use super::loose_schema::loosen;
use super::notation;
use crate::generate::ChatPrompt;
use crate::text::schema::{Signature, Types, constants};
use crate::text::{CallFormat, Pairs, Piece, ReasoningFormat, ReplyFormat};

/// Reasoning is never constrained.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reasoning {
    #[default]
    None,
    /// The model may open it.
    Possible,
    /// The template has opened it.
    Open,
}

impl Reasoning {
    pub fn after(prompt: &ChatPrompt, format: ReplyFormat) -> Self {
        let opening = prompt.split().0;
        match format.reasoning.is_opened_by(opening) {
            true => Self::Open,
            false if prompt.skips_reasoning || format.reasoning.is_closed_by(opening) => Self::None,
            false if format.reasons => Self::Possible,
            false => Self::None,
        }
    }
}

pub struct Calls<'a> {
    pub format: &'static CallFormat,
    pub functions: Vec<&'a Value>,
    pub required: bool,
    pub several: bool,
}

#[derive(Default)]
pub struct Shape<'a> {
    /// `None` for a prompt that did not go through the chat template.
    pub format: Option<&'static ReasoningFormat>,
    pub reasoning: Reasoning,
    /// Of the content.
    pub schema: Option<&'a Value>,
    pub calls: Option<Calls<'a>>,
    /// What the prompt already has of the answer.
    pub begun: &'a str,
}

impl Shape<'_> {
    /// `None` if any text will do.
    pub fn grammar(&self, scale: Option<usize>) -> Result<Option<Source>> {
        let mut lark = Lark::new(scale);
        let header = self.format.and_then(|format| format.header.as_ref());
        let content_header = quote(header.map_or("", |header| header.content));
        let content = self.schema.map(|schema| lark.json(schema.clone())).transpose()?;
        let answer = match (&self.calls, content) {
            (None, None) => return Ok(None),
            (None, Some(content)) => format!("{content_header} {content}"),
            (Some(calls), content) => {
                let (open, rest) = calls.rules(&mut lark)?;
                // A call that needs no tag may still have one.
                let tag = calls.format.opens.last().copied().filter(|_| open.is_empty());
                let all = match tag {
                    Some(tag) => format!("{}? {rest}", quote(tag)),
                    None => format!("{} {rest}", quote(open)),
                };
                match content {
                    _ if calls.required => all,
                    Some(content) => format!("{content_header} {content} | {all}"),
                    None if header.is_some() => format!("{content_header} TEXT | {all}"),
                    None if open.is_empty() => {
                        let tagged = format!("{} TEXT", quote(tag.unwrap_or_default()));
                        lark.define("PROSE", &format!(r"/[^{{\s](?s:.*)/ & ~({tagged})"))?;
                        format!("PROSE | {all}")
                    }
                    None => format!("TEXT | {} {rest}", lark.text_until(open)?),
                }
            }
        };
        let mut reasoning = String::new();
        if let Some(format) = self.format.filter(|_| self.reasoning != Reasoning::None) {
            let after = header.map_or(r"/\n{0,2}/".into(), |header| quote(header.next));
            reasoning = format!("{} {after}", lark.text_until(format.close)?);
            if self.reasoning == Reasoning::Possible {
                reasoning = format!("({} {reasoning})?", quote(format.open));
            }
        }
        Ok(Some(lark.finish(&format!("{reasoning} ({answer})"), self.begun)))
    }
}

impl Calls<'_> {
    /// The tag that opens the first call, and all that follows it.
    fn rules(&self, lark: &mut Lark) -> Result<(&'static str, String)> {
        let CallFormat { section, opens, spellings, between, .. } = self.format;
        let each = self.functions.iter().map(|function| call(lark, spellings[0], function));
        let any = each.collect::<Result<Vec<_>>>()?.join(" | ");
        let (call, is_list) = (lark.rule(&any)?, spellings[0].contains(&Piece::List));
        let open = if is_list { "" } else { opens[0] };
        let more = between.filter(|_| self.several).map_or(String::new(), |between| {
            format!("({} {call})*", quote(&format!("{between}{open}")))
        });
        Ok(match section[0].trim_end() {
            _ if is_list => (opens[0], format!(r#""[" {call} {more} "]""#)),
            "" => (open, format!("{call} {more}")),
            tag => {
                let first = quote(&format!("{}{open}", &section[0][tag.len()..]));
                (tag, format!("{first} {call} {more} {}", quote(section[1])))
            }
        })
    }
}

/// One call of `function`, after its opening tag.
fn call(lark: &mut Lark, pieces: &[Piece], function: &Value) -> Result<String> {
    let name = function["name"].as_str().unwrap_or_default();
    let mut parameters = match &function["parameters"] {
        given if !given.is_object() => json!({}),
        given if function["strict"] == true => given.clone(),
        given => loosen(given),
    };
    parameters["type"] = "object".into();
    // A function takes no arguments but those that it names. Other schemas may name them for it.
    let delegates =
        ["$ref", "anyOf", "oneOf", "allOf"].iter().any(|key| !parameters[key].is_null());
    if !delegates && parameters.get("additionalProperties").is_none() {
        parameters["additionalProperties"] = false.into();
    }
    let object = |lark: &mut Lark, key: &str| -> Result<String> {
        let opening = quote(&format!(r#"{{"name": {}, "{key}": "#, function["name"]));
        Ok(format!(r#"{opening} {} "}}""#, lark.json(parameters.clone())?))
    };
    // Neighbouring tags become one string, since llguidance's lexer cannot go back.
    let (mut rule, mut text) = (String::new(), String::new());
    for piece in pieces {
        let (before, part) = match piece {
            Piece::Tag(tag) | Piece::Optional(tag) => (*tag, None),
            Piece::Tolerated(_) => continue,
            Piece::Name => (name, None),
            Piece::NumberedName(prefix) => {
                text.extend([prefix, name]);
                (":", Some("/[0-9]{1,6}/".into()))
            }
            Piece::Id => ("", Some("/[A-Za-z0-9]{9}/".into())),
            Piece::Json => ("", Some(lark.json(parameters.clone())?)),
            Piece::Notation(mark) => ("", Some(notation::rule(lark, &parameters, mark)?)),
            Piece::Parameters(tags) => ("", Some(pairs(lark, tags, &parameters)?)),
            Piece::Object(key) => ("", Some(object(lark, key)?)),
            Piece::List => ("", Some(object(lark, "arguments")?)),
        };
        text += before;
        if let Some(part) = part {
            rule += &format!("{} {part} ", quote(&std::mem::take(&mut text)));
        }
    }
    Ok(rule + &quote(&text))
}

/// The arguments one by one, in the schema's order.
fn pairs(lark: &mut Lark, tags: &Pairs, parameters: &Value) -> Result<String> {
    let end = tags.close.trim_end();
    let (mut choices, after) = (Vec::new(), quote(&tags.close[end.len()..]));
    for signature in Signature::all_of(parameters) {
        let mut rule = String::new();
        for (key, schema) in signature.parameters() {
            let is_bare = Types::of(parameters, schema).is_bare();
            let open = if is_bare { tags.string } else { tags.json };
            let opening = quote(&[tags.key[0], key, tags.key[1], open].concat());
            let value = match is_bare {
                true => bare_value(lark, constants(parameters, schema), end)?,
                false => {
                    format!("{} {}", lark.json(standing_alone(schema, parameters))?, quote(end))
                }
            };
            let optional = if signature.requires(key) { "" } else { "?" };
            rule += &format!(" ({opening} {value} {after}){optional}");
        }
        choices.push(rule);
    }
    let count = choices.len();
    choices.retain(|rule| !rule.is_empty());
    Ok(match choices.len() {
        0 => String::new(),
        left => format!("({}){}", choices.join(" | "), if left < count { "?" } else { "" }),
    })
}

/// The schema of one parameter, with the definitions that it may refer to.
fn standing_alone(schema: &Value, parameters: &Value) -> Value {
    let mut schema = schema.clone();
    for key in ["$defs", "definitions"] {
        if let (Some(fields), Some(shared)) = (schema.as_object_mut(), parameters.get(key)) {
            fields.insert(key.into(), shared.clone());
        }
    }
    schema
}

/// A string or one of some `constants`, and the tag that ends it.
fn bare_value(lark: &mut Lark, constants: Option<&[Value]>, end: &str) -> Result<String> {
    let Some(constants) = constants else { return lark.text_until(end) };
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let choices = constants.iter().map(|value| quote(&(text(value) + end)));
    lark.rule(&Vec::from_iter(choices).join(" | "))
}
