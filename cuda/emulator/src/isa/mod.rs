//! What each instruction means. Every statement is decoded once, into a closure over rows of
//! registers, and anything that is not understood in full is refused. It knows only the
//! instructions that nibmul's kernels use.

mod async_copy;
mod atomic;
mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod decoder;
mod float;
mod halves;
mod integer;
mod load_store;
mod matrix;
mod moves;
mod operands;
mod rows;

use std::collections::HashMap;

use crate::Result;
use crate::error::{bail, ensure};
use crate::machine::{Action, Instruction, Kernel};
use crate::ptx::{Entry, Module, Statement, Type};
use decoder::Decoder;
use operands::Operands;

/// `globals` has the addresses of the module's global variables.
pub fn decode<'a>(
    module: &'a Module<'a>,
    entry: &'a Entry<'a>,
    globals: &HashMap<&'a str, u64>,
) -> Result<Kernel> {
    let mut operands = Operands::new(module, entry, globals)?;
    for statement in &entry.statements {
        let Statement { line, mnemonic, .. } = *statement;
        let instruction = instruction(&mut operands, statement)
            .map_err(|error| error.at(format!("PTX line {line} ({mnemonic})")))?;
        operands.kernel.instructions.push(instruction);
        operands.kernel.origins.push((line, mnemonic.into()));
    }
    Ok(operands.kernel)
}

fn instruction<'a>(
    operands: &mut Operands<'a>,
    statement: &'a Statement<'a>,
) -> Result<Instruction> {
    let guard = statement.guard.as_ref().map(|guard| operands.predicate(guard)).transpose()?;
    let mut decoder = Decoder::new(operands, statement);
    let action = action(&mut decoder)?;
    if let Some(modifier) = decoder.modifiers.first() {
        bail!(InvalidPtx, "unknown modifier `.{modifier}`");
    }
    ensure!(!decoder.has_operand(), InvalidPtx, "too many operands");
    Ok(Instruction { guard, members: decoder.members, action })
}

fn action(d: &mut Decoder) -> Result<Action> {
    if matches!(d.opcode, "sub" | "mul") && d.flag("f16x2") {
        return float::pairs_of_halves(d);
    }
    match d.opcode {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rem" | "min" | "max" | "abs" | "neg"
        | "sqrt" | "rcp" => match d.data_type()? {
            Type::F32 => float::arithmetic(d),
            other => integer::arithmetic(d, other),
        },
        "dp4a" | "dp2a" => integer::dot_product(d),
        "and" | "or" | "xor" | "not" => bits::logic(d),
        "shl" | "shr" => bits::shift(d),
        "prmt" => bits::permute(d),
        "bfi" => bits::insert_field(d),
        "popc" => bits::count_ones(d),
        "setp" => compare::set_predicate(d),
        "selp" => compare::select(d),
        "cvt" => convert::convert(d),
        "mov" => moves::mov(d),
        "cvta" => moves::to_global_address(d),
        "ld" => load_store::load(d),
        "st" => load_store::store(d),
        "prefetch" => load_store::prefetch(d),
        "atom" => atomic::increment(d),
        "cp" => async_copy::decode(d),
        "shfl" => collective::shuffle(d),
        "vote" => collective::ballot(d),
        "mma" => matrix::multiply(d),
        "ldmatrix" => matrix::load(d),
        "bra" => control::branch(d),
        "bar" => control::barrier(d),
        "griddepcontrol" => control::dependency(d),
        "membar" => control::fence(d),
        "ret" => Ok(Action::Exit),
        _ => bail!(InvalidPtx, "unknown instruction"),
    }
}
