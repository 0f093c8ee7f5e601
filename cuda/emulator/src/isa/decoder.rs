//! A cursor over one statement's modifiers and operands, and the ways to make an action of a
//! function on one lane's values.

use super::operands::{Address, Operands, Place};
use crate::Result;
use crate::error::{bail, ensure, error};
use crate::machine::{ALL_LANES, Action, Lane, Predicate, Registers, Spaces};
use crate::ptx::{Operand, Space, Statement, Type};

pub trait Shareable: Send + Sync + 'static {}
impl<T: Send + Sync + 'static> Shareable for T {}

pub fn compute(action: impl Fn(&mut Registers, u32) + Shareable) -> Result<Action> {
    Ok(Action::Compute(Box::new(action)))
}

pub fn effect(
    action: impl Fn(&mut Registers, &mut Spaces, u32) -> Result + Shareable,
) -> Result<Action> {
    Ok(Action::Effect(Box::new(action)))
}

pub fn unknown_form<T>() -> Result<T> {
    bail!(InvalidPtx, "unknown form of this instruction")
}

pub struct Decoder<'d, 'a> {
    pub opcode: &'a str,
    /// Those that nothing has asked for yet.
    pub modifiers: Vec<&'a str>,
    pub members: Option<usize>,
    pub scope: usize,
    pub operands: &'d mut Operands<'a>,
    remaining: &'a [Operand<'a>],
}

impl<'d, 'a> Decoder<'d, 'a> {
    pub fn new(operands: &'d mut Operands<'a>, statement: &'a Statement<'a>) -> Self {
        let mut words = statement.mnemonic.split('.');
        Self {
            opcode: words.next().unwrap_or_default(),
            modifiers: words.collect(),
            members: None,
            scope: statement.scope,
            operands,
            remaining: &statement.operands,
        }
    }

    /// Takes the first modifier that `named` knows.
    pub fn modifier<T>(&mut self, named: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut modifiers = self.modifiers.iter().enumerate();
        let (index, value) = modifiers.find_map(|(index, word)| Some((index, named(word)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|word| names.contains(&word).then_some(word))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub fn required(&mut self, names: &[&str]) -> Result<&'a str> {
        self.one_of(names)
            .ok_or_else(|| error!(InvalidPtx, "unknown form: expected .{}", names.join(" or .")))
    }

    pub fn all(&mut self, names: &[&str]) -> Result {
        names.iter().try_for_each(|name| self.required(&[name]).map(drop))
    }

    pub fn data_type(&mut self) -> Result<Type> {
        self.modifier(Type::named).ok_or_else(|| error!(InvalidPtx, "unknown or missing type"))
    }

    pub fn space(&mut self) -> Result<Space> {
        self.modifier(Space::named)
            .ok_or_else(|| error!(InvalidPtx, "unknown or missing state space"))
    }

    pub fn needs_target(&self, needed: u32) -> Result {
        let target = self.operands.module.target;
        ensure!(target >= needed, InvalidPtx, "needs sm_{needed}, but the target is sm_{target}");
        Ok(())
    }

    pub fn needs_whole_warp(&mut self) -> Result {
        self.all(&["sync", "aligned"])?;
        self.members = Some(self.operands.constant(ALL_LANES.into(), false));
        Ok(())
    }

    pub fn has_operand(&self) -> bool {
        !self.remaining.is_empty()
    }

    pub fn peek(&self, ahead: usize) -> Option<&'a Operand<'a>> {
        self.remaining.get(ahead)
    }

    pub fn operand(&mut self) -> Result<&'a Operand<'a>> {
        self.remaining.split_off_first().ok_or_else(|| error!(InvalidPtx, "too few operands"))
    }

    /// The elements of a vector operand. A scalar is a vector of one.
    pub fn vector(&mut self, length: usize) -> Result<&'a [Operand<'a>]> {
        let elements = match self.operand()? {
            Operand::Vector(elements) => elements,
            scalar => std::slice::from_ref(scalar),
        };
        ensure!(elements.len() == length, InvalidPtx, "expected a vector of {length}");
        Ok(elements)
    }

    pub fn sources(&mut self, length: usize, wanted: Type) -> Result<Vec<usize>> {
        self.vector(length)?.iter().map(|element| self.operands.source(element, wanted)).collect()
    }

    pub fn destinations(&mut self, length: usize, wanted: Type) -> Result<Vec<Place>> {
        let elements = self.vector(length)?.iter();
        elements.map(|element| self.operands.destination(element, wanted)).collect()
    }

    pub fn source(&mut self, wanted: Type) -> Result<usize> {
        let operand = self.operand()?;
        self.operands.source(operand, wanted)
    }

    pub fn source_place(&mut self, wanted: Type) -> Result<Place> {
        Ok(Place { row: self.source(wanted)?, wide: wanted.bits() == 64 })
    }

    pub fn destination_place(&mut self, wanted: Type) -> Result<Place> {
        let operand = self.operand()?;
        self.operands.destination(operand, wanted)
    }

    pub fn destination(&mut self, wanted: Type) -> Result<usize> {
        let place = self.destination_place(wanted)?;
        ensure!(place.wide == (wanted.bits() == 64), InvalidPtx, "the destination is too wide");
        Ok(place.row)
    }

    /// A destination with an optional predicate beside it: `d` or `d|p`.
    pub fn destination_pair(&mut self, wanted: Type) -> Result<(usize, Option<usize>)> {
        let Some(Operand::Pair(pair)) = self.peek(0) else {
            return Ok((self.destination(wanted)?, None));
        };
        self.operand()?;
        let predicate = self.operands.destination(&pair[1], Type::Predicate)?;
        Ok((self.operands.destination(&pair[0], wanted)?.row, Some(predicate.row)))
    }

    pub fn predicate(&mut self) -> Result<Predicate> {
        let operand = self.operand()?;
        self.operands.predicate(operand)
    }

    pub fn address(&mut self, space: Space) -> Result<Address> {
        let operand = self.operand()?;
        self.operands.address(operand, space)
    }

    pub fn immediate(&mut self) -> Result<u64> {
        match self.operand()? {
            &Operand::Integer(value) => Ok(value),
            other => bail!(InvalidPtx, "{other:?} is not an integer"),
        }
    }
}

macro_rules! lane_map {
    ($name:ident: $($value:ident $type:ident),*) => {
        impl Decoder<'_, '_> {
            /// The operands are a destination, then the arguments of `function`.
            pub fn $name<$($type: Lane,)* R: Lane>(
                &mut self,
                function: impl Fn($($type),*) -> R + Shareable,
            ) -> Result<Action> {
                let destination = self.destination(R::TYPE)?;
                $(let $value = self.source($type::TYPE)?;)*
                compute(move |registers, lanes| {
                    let result = {
                        $(let $value = registers.reader::<$type>($value);)*
                        Registers::evaluate(|lane| function($($value(lane)),*))
                    };
                    registers.store::<R>(destination, lanes, &result);
                })
            }
        }
    };
}

lane_map!(map1: a A);
lane_map!(map2: a A, b B);
lane_map!(map3: a A, b B, c C);
lane_map!(map4: a A, b B, c C, e E);

/// Evaluates `$body` with `$alias` as the Rust type for a PTX integer type of 16 bits or more.
macro_rules! with_integer {
    ($data_type:expr, $alias:ident => $body:expr) => {
        $crate::isa::decoder::with_type!($data_type, $alias => $body;
            Type::Unsigned(16) | Type::Bits(16) => u16, Type::Signed(16) => i16,
            Type::Unsigned(32) | Type::Bits(32) => u32, Type::Signed(32) => i32,
            Type::Unsigned(64) | Type::Bits(64) => u64, Type::Signed(64) => i64)
    };
}

/// Evaluates `$body` with `$alias` as the Rust type that is listed for `$key`.
macro_rules! with_type {
    ($key:expr, $alias:ident => $body:expr; $($pattern:pat => $rust:ty),*) => {
        match $key {
            $($pattern => {
                type $alias = $rust;
                $body
            })*
            _ => $crate::isa::decoder::unknown_form(),
        }
    };
}

pub(super) use {with_integer, with_type};
