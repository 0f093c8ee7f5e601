//! Parses what stands outside kernels' bodies: the header, variables and signatures.

use super::tokens::Tokens;
use super::{Entry, Module, Operand, Space, Type, Variable, body};
use crate::Result;
use crate::error::{bail, ensure, error};

pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut tokens = Tokens::new(text);
    let mut module = Module::default();
    let at_line =
        |error: crate::Error, tokens: &Tokens| error.at(format!("PTX line {}", tokens.line()));
    header(&mut tokens, &mut module).map_err(|error| at_line(error, &tokens))?;
    while !tokens.peek().is_empty() {
        if tokens.accept(".entry") {
            let mut entry = Entry::default();
            signature(&mut tokens, &mut entry)
                .and_then(|()| body::parse(&mut tokens, &mut entry))
                .map_err(|error| at_line(error, &tokens).at(format!("kernel {}", entry.name)))?;
            module.entries.push(entry);
        } else {
            declaration(&mut tokens, &mut module).map_err(|error| at_line(error, &tokens))?;
        }
    }
    Ok(module)
}

fn header(tokens: &mut Tokens, module: &mut Module) -> Result {
    tokens.expect(".version")?;
    let version = tokens.take();
    module.version = version
        .split_once('.')
        .and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()))
        .ok_or_else(|| error!(InvalidPtx, "unknown version `{version}`"))?;
    tokens.expect(".target")?;
    let target = tokens.take();
    module.target = target
        .strip_prefix("sm_")
        .and_then(|number| number.parse().ok())
        .ok_or_else(|| error!(InvalidPtx, "unknown target `{target}`"))?;
    tokens.expect(".address_size")?;
    tokens.expect("64")
}

fn declaration<'a>(tokens: &mut Tokens<'a>, module: &mut Module<'a>) -> Result {
    match tokens.peek() {
        ".visible" | ".extern" | ".weak" => _ = tokens.take(),
        ".file" => tokens.skip_line(),
        ".func" => bail!(InvalidPtx, "device functions are not emulated: inline them"),
        ".global" | ".shared" => {
            module.variables.push(variable(tokens)?);
            tokens.expect(";")?;
        }
        other => bail!(InvalidPtx, "unknown directive `{other}`"),
    }
    Ok(())
}

fn signature<'a>(tokens: &mut Tokens<'a>, entry: &mut Entry<'a>) -> Result {
    entry.name = tokens.name()?;
    if tokens.accept("(") && !tokens.accept(")") {
        entry.variables = tokens.list(variable)?;
        tokens.expect(")")?;
    }
    loop {
        if tokens.accept(".maxntid") {
            entry.max_threads = Some(extents(tokens)?.into_iter().fold(1, u32::saturating_mul));
        } else if tokens.accept(".reqntid") {
            entry.required_block = Some(extents(tokens)?);
        } else if tokens.accept(".minnctapersm") || tokens.accept(".maxnreg") {
            tokens.count()?;
        } else {
            return Ok(());
        }
    }
}

fn extents(tokens: &mut Tokens) -> Result<[u32; 3]> {
    let given = tokens.list(Tokens::count)?;
    Ok([0, 1, 2].map(|axis| given.get(axis).copied().unwrap_or(1)))
}

pub fn variable<'a>(tokens: &mut Tokens<'a>) -> Result<Variable<'a>> {
    let Some(space) = tokens.directive(Space::named) else {
        bail!(InvalidPtx, "unknown state space `{}`", tokens.peek());
    };
    let alignment = if tokens.accept(".align") { Some(tokens.count()? as usize) } else { None };
    let element = tokens.data_type()?;
    let alignment = alignment.unwrap_or(element.bytes());
    let usable = alignment.is_power_of_two() && alignment <= 4096;
    ensure!(usable, InvalidPtx, "{alignment} is not an alignment");
    let name = tokens.name()?;
    let mut size = Some(element.bytes());
    if tokens.accept("[") {
        size = match tokens.peek() {
            "]" => None,
            _ => Some(element.bytes() * tokens.count()? as usize),
        };
        tokens.expect("]")?;
    }
    let mut initial = Vec::new();
    if tokens.accept("=") {
        let braced = tokens.accept("{");
        for literal in tokens.list(Tokens::literal)? {
            initial.extend(&literal.bits_as(element)?.to_le_bytes()[..element.bytes()]);
        }
        if braced {
            tokens.expect("}")?;
        }
        let size = *size.get_or_insert(initial.len());
        ensure!(initial.len() <= size, InvalidPtx, "{name} has too many initial values");
    }
    ensure!(size.is_some() || space == Space::Shared, InvalidPtx, "{name} has no size");
    Ok(Variable { name, space, alignment, size, initial })
}

impl Operand<'_> {
    /// The bits of a literal that stands where a `wanted` is expected.
    pub fn bits_as(&self, wanted: Type) -> Result<u64> {
        Ok(match (self, wanted) {
            (&Self::Double(bits), Type::F32) => (f64::from_bits(bits) as f32).to_bits().into(),
            (&Self::Single(bits), _) if wanted.bits() == 32 => bits.into(),
            (&Self::Integer(value), _) if wanted != Type::F32 => value,
            _ => bail!(InvalidPtx, "{self:?} cannot be read as {wanted:?}"),
        })
    }
}
