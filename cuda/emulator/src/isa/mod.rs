//! What each instruction means. Every statement is decoded once, into a closure over rows of
//! registers, and anything that is not understood in full is refused.

mod async_copy;
mod atomic;
mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod decoder;
mod float;
mod integer;
mod load_store;
mod matrix;
mod moves;
mod narrow_float;
mod operands;
mod rounding;
mod rows;

use std::collections::HashMap;

use crate::Result;
use crate::error::{bail, ensure};
use crate::machine::{Action, Instruction, Kernel};
use crate::ptx::{Entry, Module, Statement, Type};
use decoder::Decoder;
use operands::Operands;

/// `globals` has the addresses of the module's global and constant variables.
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
    match d.opcode {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rem" | "min" | "max" | "abs" | "neg"
        | "addc" | "subc" | "madc" | "mul24" | "mad24" | "sad" | "copysign" | "sqrt" | "rsqrt"
        | "rcp" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => match d.data_type()? {
            Type::F32 => float::single(d),
            Type::F64 => float::double(d),
            integer if integer.is_integer() => integer::arithmetic(d, integer),
            narrow => narrow_float::arithmetic(d, narrow),
        },
        "dp4a" | "dp2a" => integer::dot_product(d),
        "and" | "or" | "xor" | "not" | "cnot" => bits::logic(d),
        "shl" | "shr" => bits::shift(d),
        "shf" => bits::funnel_shift(d),
        "lop3" => bits::lookup(d),
        "prmt" => bits::permute(d),
        "bfe" | "bfi" => bits::field(d),
        "popc" | "clz" | "brev" | "bfind" => bits::scan(d),
        "setp" | "set" => compare::set(d),
        "selp" | "slct" => compare::select(d),
        "testp" => compare::test(d),
        "cvt" => convert::convert(d),
        "mov" => moves::mov(d),
        "cvta" => moves::convert_address(d),
        "ld" | "ldu" => load_store::load(d),
        "st" => load_store::store(d),
        "prefetch" => load_store::prefetch(d),
        "createpolicy" => load_store::create_policy(d),
        "atom" | "red" => atomic::atomic(d),
        "cp" => async_copy::decode(d),
        "shfl" => collective::shuffle(d),
        "vote" => collective::vote(d),
        "redux" => collective::reduce(d),
        "activemask" => collective::active_mask(d),
        "mma" => matrix::multiply(d),
        "ldmatrix" => matrix::load(d),
        "bra" | "brx" => control::branch(d),
        "bar" | "barrier" => control::barrier(d),
        "membar" | "fence" => control::fence(d),
        "ret" | "exit" | "trap" => control::end(d),
        _ => bail!(InvalidPtx, "unknown instruction"),
    }
}
