//! From a template's source to minijinja's instructions, with calls to the limits woven in.

use minijinja::machinery::{
    CodeGenerator, Instruction, Instructions, Token, WhitespaceConfig, parse, tokenize,
};
use minijinja::{Error, Value};

use super::invalid;
use super::limits::{CHECK_REPEAT, CHECK_TIME, CHECK_VALUE};
use super::python::{APPEND, CONCATENATE, LOOP_OVER, POP, SUBSCRIPT};

// The largest published template has 152 KiB, and the longest tag about 2,300 tokens.
const MAX_BYTES: usize = 512 << 10;
// The parser and the code generator recurse once for each operator in a chain and each `elif`.
const MAX_TOKENS_IN_TAG: usize = 1 << 13;
const MAX_ELIFS: usize = 1 << 12;

/// Each `*list` in a call is copied to the stack, where nothing measures it.
const MAX_UNPACKED: usize = 8;

const NAME: &str = "chat template";
const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };

/// Checks the source's size, and rewrites what minijinja would refuse or compute unchecked.
pub fn prepare(source: &str) -> Result<String, Error> {
    if source.len() > MAX_BYTES {
        return Err(invalid(format!("it is over {} KiB long", MAX_BYTES >> 10)));
    }
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut copied) = (String::new(), 0);
    let (mut previous, mut tag_start, mut elifs) = (Token::BlockEnd, 0, 0);
    for (index, token) in tokenize(&source, false, Default::default(), WHITESPACE).enumerate() {
        let (token, span) = token?;
        if matches!(token, Token::BlockStart | Token::VariableStart | Token::TemplateData(_)) {
            tag_start = index;
        }
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        if elifs > MAX_ELIFS || index - tag_start > MAX_TOKENS_IN_TAG {
            return Err(invalid(format!(
                "it has over {MAX_ELIFS} elifs, or over {MAX_TOKENS_IN_TAG} tokens in one tag"
            )));
        }
        let mut end = span.end_offset as usize;
        let replacement = match (&previous, &token) {
            (Token::BlockStart, Token::Ident("set")) => {
                list_update(&source[end..]).map(|(statement, len)| {
                    end += len;
                    statement
                })
            }
            // transformers marks the assistant's text with this tag, which prints its body.
            (Token::BlockStart, Token::Ident("generation")) => Some("with".into()),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith".into()),
            (Token::ParenOpen | Token::Comma, Token::Mul) => None,
            // A filter stops the compiler from folding constants, which it does with no limits
            // and with its own way of printing.
            (_, Token::Mul) => Some(format!("|{CHECK_TIME}*")),
            (_, Token::Tilde) => Some(format!("|{CHECK_TIME}~")),
            _ => None,
        };
        if let Some(replacement) = replacement {
            prepared.extend([&source[copied..span.start_offset as usize], &replacement]);
            copied = end;
        }
        previous = token;
    }
    Ok(prepared + &source[copied..])
}

/// Turns `set x = ns.list.pop(`, or `.append(`, into an assignment to `ns.list` as well. No list
/// can change here, since it could then grow after it was measured.
///
/// `text` follows the `set`. Also returns how many of its bytes are replaced.
fn list_update(text: &str) -> Option<(String, usize)> {
    let len = text.find(|c: char| !c.is_ascii_alphanumeric() && !"_. =".contains(c))?;
    let (target, path) = text[..len].split_once('=').filter(|_| text[len..].starts_with('('))?;
    let (list, method) = path.trim().rsplit_once('.')?;
    let filter = match method {
        "append" => APPEND,
        "pop" => POP,
        _ => return None,
    };
    let is_attribute = list.matches('.').count() == 1 && !list.contains([' ', '=']);
    is_attribute.then(|| (format!("set{target}, {list} = {list}|{filter}"), len))
}

/// Compiles a [`prepare`]d source.
pub fn instructions(source: &str) -> Result<Instructions<'_>, Error> {
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&parse(source, NAME, Default::default(), WHITESPACE)?);
    let (plain, _) = generator.finish();

    let (mut checked, mut new_places) = (Instructions::new(NAME, source), Vec::new());
    let mut previous = &Instruction::DiscardTop;
    for (place, instruction) in (0..).map_while(|place| Some((place, plain.get(place)?))) {
        if matches!(instruction, Instruction::UnpackLists(count) if *count > MAX_UNPACKED) {
            return Err(invalid(format!("it unpacks over {MAX_UNPACKED} lists in one call")));
        }
        new_places.push(checked.len() as u32);
        for step in with_checks(previous, instruction) {
            checked.add_with_line(step, plain.get_line(place).unwrap_or(1) as u16);
        }
        previous = instruction;
    }
    new_places.push(checked.len() as u32);
    for place in 0..checked.len() as u32 {
        if let Some(target) = checked.get_mut(place).and_then(jump_target) {
            *target = new_places[*target as usize];
        }
    }
    Ok(checked)
}

/// The steps that replace `instruction`: every value that it makes is measured, and every
/// variable or turn of a loop looks at the clock.
fn with_checks<'a>(
    previous: &Instruction<'a>,
    instruction: &Instruction<'a>,
) -> Vec<Instruction<'a>> {
    use Instruction::*;
    // The last field is a slot in a cache of filters; the maximum means none.
    let filter = |name, arguments| ApplyFilter(name, Some(arguments), u8::MAX);
    let (same, check) = (instruction.clone(), filter(CHECK_VALUE, 1));
    match instruction {
        Lookup(_) | Iterate(_) => vec![same, filter(CHECK_TIME, 1)],
        EmitRaw(text) => vec![LoadConst(Value::from(*text)), check, Emit],
        Emit => vec![filter("string", 1), check, Emit],
        StringConcat => vec![filter(CONCATENATE, 2), check],
        Mul => vec![filter(CHECK_REPEAT, 2), UnpackList(2), Mul, check],
        Slice => vec![filter(SUBSCRIPT, 4), check],
        PushLoop(_) => vec![filter(LOOP_OVER, 1), same],
        // `previous` loads the namespace, which has just grown.
        SetAttr(_) => vec![same, previous.clone(), check, DiscardTop],
        Add | BuildList(_) | BuildMap(_) | EndCapture | ApplyFilter(..) | CallFunction(..)
        | CallMethod(..) | CallObject(_) => vec![same, check],
        _ => vec![same],
    }
}

fn jump_target<'a>(instruction: &'a mut Instruction<'_>) -> Option<&'a mut u32> {
    use Instruction::*;
    match instruction {
        Iterate(target)
        | Jump(target)
        | JumpIfFalse(target)
        | JumpIfFalseOrPop(target)
        | JumpIfTrueOrPop(target)
        | BuildMacro(_, target, _) => Some(target),
        _ => None,
    }
}
