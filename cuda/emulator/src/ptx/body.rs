//! Parses a kernel's body, and gives each register of each scope its own number.

use std::collections::HashMap;

use super::tokens::Tokens;
use super::{Entry, Operand, Statement, module};
use crate::Result;
use crate::error::{bail, ensure};

/// Far more than nvcc declares, and little enough to allocate.
const MAX_REGISTERS: usize = 1 << 22;

#[derive(Default)]
struct Scope<'a> {
    number: usize,
    registers: HashMap<&'a str, usize>,
    /// `%r<8>` is kept as its prefix, its first number and its length.
    ranges: Vec<(&'a str, usize, usize)>,
}

impl Scope<'_> {
    fn register(&self, name: &str) -> Option<usize> {
        let in_range = self.ranges.iter().find_map(|&(prefix, first, length)| {
            let index: usize = name.strip_prefix(prefix)?.parse().ok()?;
            (index < length).then(|| first + index)
        });
        in_range.or_else(|| self.registers.get(name).copied())
    }
}

pub fn parse<'a>(tokens: &mut Tokens<'a>, entry: &mut Entry<'a>) -> Result {
    tokens.expect("{")?;
    entry.enclosing_scopes.push(None);
    let mut scopes = vec![Scope::default()];
    while let Some(scope) = scopes.last_mut() {
        let number = scope.number;
        if tokens.accept("{") {
            scopes.push(Scope { number: entry.enclosing_scopes.len(), ..Scope::default() });
            entry.enclosing_scopes.push(Some(number));
        } else if tokens.accept("}") {
            scopes.pop();
        } else if tokens.accept(".reg") {
            declare_registers(tokens, entry, scope)?;
        } else if tokens.accept(".pragma") {
            tokens.take();
            tokens.expect(";")?;
        } else if tokens.peek() == ".loc" {
            tokens.skip_line();
        } else if tokens.peek() == ".shared" {
            entry.variables.push(module::variable(tokens)?);
            tokens.expect(";")?;
        } else if !tokens.accept(";") {
            statement_or_label(tokens, entry, &scopes, number)?;
        }
    }
    Ok(())
}

fn declare_registers<'a>(
    tokens: &mut Tokens<'a>,
    entry: &mut Entry<'a>,
    scope: &mut Scope<'a>,
) -> Result {
    let data_type = tokens.data_type()?;
    tokens.list(|tokens| {
        let (name, first) = (tokens.name()?, entry.registers.len());
        let mut length = 1;
        if tokens.accept("<") {
            length = tokens.count()? as usize;
            scope.ranges.push((name, first, length));
            tokens.expect(">")?;
        } else {
            scope.registers.insert(name, first);
        }
        ensure!(first + length <= MAX_REGISTERS, InvalidPtx, "too many registers");
        entry.registers.resize(first + length, data_type);
        Ok(())
    })?;
    tokens.expect(";")
}

fn statement_or_label<'a>(
    tokens: &mut Tokens<'a>,
    entry: &mut Entry<'a>,
    scopes: &[Scope],
    scope: usize,
) -> Result {
    let line = tokens.line();
    let guard = if tokens.accept("@") { Some(scalar(tokens, scopes)?) } else { None };
    let word = tokens.name()?;
    if guard.is_none() && tokens.accept(":") {
        let is_new = entry.labels.insert((scope, word), entry.statements.len()).is_none();
        ensure!(is_new, InvalidPtx, "the label {word} is defined twice");
        return Ok(());
    }
    let operands = match tokens.peek() {
        ";" => Vec::new(),
        _ => tokens.list(|tokens| operand(tokens, scopes))?,
    };
    entry.statements.push(Statement { line, scope, guard, mnemonic: word, operands });
    tokens.expect(";")
}

fn operand<'a>(tokens: &mut Tokens<'a>, scopes: &[Scope]) -> Result<Operand<'a>> {
    if tokens.accept("{") {
        let elements = tokens.list(|tokens| scalar(tokens, scopes))?;
        tokens.expect("}")?;
        return Ok(Operand::Vector(elements));
    }
    if tokens.accept("[") {
        let address = Operand::Address(Box::new(scalar(tokens, scopes)?), offset(tokens)?);
        tokens.expect("]")?;
        return Ok(address);
    }
    let first = scalar(tokens, scopes)?;
    Ok(match tokens.accept("|") {
        true => Operand::Pair(Box::new([first, scalar(tokens, scopes)?])),
        false => first,
    })
}

fn scalar<'a>(tokens: &mut Tokens<'a>, scopes: &[Scope]) -> Result<Operand<'a>> {
    if tokens.peek().starts_with(|c: char| c.is_ascii_digit() || c == '-') {
        return tokens.literal();
    }
    let negated = tokens.accept("!");
    let name = tokens.name()?;
    Ok(match (scopes.iter().rev().find_map(|scope| scope.register(name)), negated) {
        (Some(register), false) => Operand::Register(register),
        (Some(register), true) => Operand::Negated(register),
        (None, true) => bail!(InvalidPtx, "unknown register `{name}`"),
        (None, false) if name == "_" => Operand::Sink,
        (None, false) => Operand::Name(name, offset(tokens)?),
    })
}

fn offset(tokens: &mut Tokens) -> Result<u64> {
    if tokens.accept("+") || tokens.peek() == "-" { tokens.integer() } else { Ok(0) }
}
