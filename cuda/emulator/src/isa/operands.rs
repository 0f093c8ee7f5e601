//! Turns operands into rows. Literals, variables' addresses and special registers get rows too,
//! so no instruction has to tell them from registers.

use std::collections::HashMap;

use super::rows;
use crate::Result;
use crate::error::{bail, ensure};
use crate::machine::{Kernel, LANES, Predicate, Registers, Special};
use crate::ptx::{Entry, Module, Operand, Space, Type, Variable};

/// A register that may be wider than its instruction's type, as `ld`, `st` and `cvt` allow.
#[derive(Clone, Copy)]
pub struct Place {
    pub row: usize,
    pub wide: bool,
}

impl Place {
    pub fn read(self, registers: &Registers) -> [u64; LANES] {
        match self.wide {
            true => registers.read(self.row),
            false => std::array::from_fn(|lane| registers.row(self.row)[lane].into()),
        }
    }

    pub fn write(self, registers: &mut Registers, lanes: u32, values: &[u64; LANES]) {
        match self.wide {
            true => registers.write(self.row, lanes, |lane| values[lane]),
            false => registers.write(self.row, lanes, |lane| values[lane] as u32),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Address {
    base: Place,
    offset: u64,
}

impl Address {
    pub fn read(self, registers: &Registers) -> [u64; LANES] {
        let width = if self.base.wide { u64::MAX } else { u32::MAX.into() };
        let mut addresses = self.base.read(registers);
        addresses.iter_mut().for_each(|base| *base = base.wrapping_add(self.offset) & width);
        addresses
    }
}

pub struct Operands<'a> {
    pub module: &'a Module<'a>,
    pub entry: &'a Entry<'a>,
    pub kernel: Kernel,
    rows: Vec<usize>,
    constants: HashMap<(u64, bool), usize>,
    addresses: HashMap<&'a str, u64>,
    /// Two rows for results that nothing reads.
    sink: usize,
}

impl<'a> Operands<'a> {
    pub fn new(
        module: &'a Module<'a>,
        entry: &'a Entry<'a>,
        globals: &HashMap<&'a str, u64>,
    ) -> Result<Self> {
        let rows = rows::assign(entry);
        let kernel = Kernel {
            name: entry.name.into(),
            rows: rows.total + 2,
            lasting_rows: rows.lasting,
            max_threads: entry.max_threads,
            required_block: entry.required_block,
            ..Kernel::default()
        };
        let mut operands = Self {
            module,
            entry,
            kernel,
            rows: rows.of_register,
            constants: HashMap::new(),
            addresses: globals.clone(),
            sink: rows.total,
        };
        for variable in entry.variables.iter().filter(|variable| variable.space == Space::Param) {
            operands.address_of(variable)?;
        }
        Ok(operands)
    }

    pub fn constant(&mut self, bits: u64, wide: bool) -> usize {
        let kernel = &mut self.kernel;
        *self.constants.entry((bits, wide)).or_insert_with(|| {
            let row = kernel.rows;
            kernel.rows += 1 + usize::from(wide);
            kernel.constants.extend((row..kernel.rows).zip([bits as u32, (bits >> 32) as u32]));
            row
        })
    }

    /// The width of a register operand.
    pub fn bits(&self, operand: &Operand) -> Option<u32> {
        let &Operand::Register(register) = operand else { return None };
        Some(self.entry.registers[register].bits())
    }

    pub fn source(&mut self, operand: &Operand<'a>, wanted: Type) -> Result<usize> {
        let bits = match *operand {
            Operand::Register(_) => return Ok(self.destination(operand, wanted)?.row),
            Operand::Name(name, offset) => match Special::named(name) {
                Some(special) if wanted.bits() <= 32 => return Ok(self.special(special)),
                _ => self.variable(name)?.1.wrapping_add(offset),
            },
            _ => operand.bits_as(wanted)?,
        };
        Ok(self.constant(bits, wanted.bits() == 64))
    }

    pub fn destination(&self, operand: &Operand, wanted: Type) -> Result<Place> {
        let register = match *operand {
            Operand::Register(register) => register,
            Operand::Sink => return Ok(Place { row: self.sink, wide: wanted.bits() == 64 }),
            Operand::Name(name, _) => bail!(InvalidPtx, "unknown register `{name}`"),
            _ => bail!(InvalidPtx, "{operand:?} is not a register"),
        };
        let held = self.entry.registers[register];
        let fits = held.bits() >= wanted.bits()
            && (held == Type::Predicate) == (wanted == Type::Predicate);
        ensure!(fits, InvalidPtx, "a {held:?} register cannot hold a {wanted:?}");
        Ok(Place { row: self.rows[register], wide: held.bits() == 64 })
    }

    pub fn predicate(&mut self, operand: &Operand<'a>) -> Result<Predicate> {
        let (operand, negated) = match *operand {
            Operand::Negated(register) => (&Operand::Register(register), true),
            _ => (operand, false),
        };
        Ok(Predicate { row: self.source(operand, Type::Predicate)?, negated })
    }

    pub fn address(&mut self, operand: &Operand<'a>, space: Space) -> Result<Address> {
        let &Operand::Address(ref base, offset) = operand else {
            bail!(InvalidPtx, "{operand:?} is not an address");
        };
        if let Operand::Name(name, _) = **base {
            let home = self.variable(name)?.0;
            ensure!(space == home, InvalidPtx, "{name} is not in the {space:?} space");
        }
        let bits = self.bits(base).unwrap_or(64).max(32);
        let base = Place { row: self.source(base, Type::Bits(bits))?, wide: bits == 64 };
        Ok(Address { base, offset })
    }

    fn special(&mut self, special: Special) -> usize {
        let kernel = &mut self.kernel;
        if let Some(&(row, _)) = kernel.specials.iter().find(|(_, known)| *known == special) {
            return row;
        }
        kernel.specials.push((kernel.rows, special));
        kernel.rows += 1;
        kernel.rows - 1
    }

    fn variable(&mut self, name: &str) -> Result<(Space, u64)> {
        let mut visible = self.entry.variables.iter().chain(&self.module.variables);
        let Some(variable) = visible.find(|variable| variable.name == name) else {
            bail!(InvalidPtx, "unknown name `{name}`");
        };
        Ok((variable.space, self.address_of(variable)?))
    }

    /// Lays a variable out on first use, since a kernel pays only for the shared ones it names.
    fn address_of(&mut self, variable: &Variable<'a>) -> Result<u64> {
        if let Some(&address) = self.addresses.get(variable.name) {
            return Ok(address);
        }
        let segments = match variable.space {
            Space::Param => &mut self.kernel.parameters,
            _ => &mut self.kernel.shared,
        };
        let address = match variable.size {
            Some(size) => segments.add(variable.name, variable.alignment, size)?,
            None => segments.dynamic_address(variable.alignment)?,
        };
        self.addresses.insert(variable.name, address);
        Ok(address)
    }
}
