//! Gives registers their rows. nvcc names thousands of short-lived registers; letting them share
//! rows keeps a warp in the host's first-level cache.

use crate::ptx::{Entry, Operand, Statement};

pub struct Rows {
    /// By register number.
    pub of_register: Vec<usize>,
    /// The rows below this belong to one register each.
    pub lasting: usize,
    pub total: usize,
}

#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    /// It is written before it is read, and no branch can land between its first and last use.
    temporary: bool,
}

pub fn assign(entry: &Entry) -> Rows {
    let height = |register: usize| entry.registers[register].bits().div_ceil(32) as usize;
    let lives = lives(entry);
    let mut of_register = vec![0; lives.len()];
    let mut total = 0;
    // At one statement births sort before deaths, so a result never shares with its sources.
    let mut events = Vec::new();
    for (register, life) in lives.into_iter().enumerate() {
        match life {
            Some(Life { first, last, temporary: true }) => {
                events.extend([(first, false, register), (last, true, register)]);
            }
            Some(_) => {
                of_register[register] = total;
                total += height(register);
            }
            None => {}
        }
    }
    let lasting = total;
    events.sort_unstable();
    let mut free_by_height = [Vec::new(), Vec::new()];
    for (_, dies, register) in events {
        let free = &mut free_by_height[height(register) - 1];
        if dies {
            free.push(of_register[register]);
        } else if let Some(row) = free.pop() {
            of_register[register] = row;
        } else {
            of_register[register] = total;
            total += height(register);
        }
    }
    Rows { of_register, lasting, total }
}

fn lives(entry: &Entry) -> Vec<Option<Life>> {
    let mut labelled = vec![false; entry.statements.len() + 1];
    entry.labels.values().for_each(|&index| labelled[index] = true);
    let mut lives = vec![None; entry.registers.len()];
    let mut last_label = 0;
    for (index, statement) in entry.statements.iter().enumerate() {
        if labelled[index] {
            last_label = index;
        }
        let mut mention = |operand: &Operand, written: bool| {
            visit_registers(operand, &mut |register| {
                let new = Life { first: index, last: index, temporary: written };
                let life = lives[register].get_or_insert(new);
                life.last = index;
                life.temporary &= life.first >= last_label;
            });
        };
        // Sources go first, since a statement may read the register that it writes.
        let (results, sources) = statement.operands.split_at(always_writes(statement).into());
        statement.guard.iter().chain(sources).for_each(|operand| mention(operand, false));
        results.iter().for_each(|operand| mention(operand, true));
    }
    lives
}

fn always_writes(statement: &Statement) -> bool {
    let only_reads = statement.mnemonic.starts_with("bar");
    let has_result = !matches!(statement.operands.first(), None | Some(Operand::Address(..)));
    has_result && !only_reads && statement.guard.is_none()
}

fn visit_registers(operand: &Operand, visit: &mut impl FnMut(usize)) {
    match operand {
        &Operand::Register(register) | &Operand::Negated(register) => visit(register),
        Operand::Address(base, _) => visit_registers(base, visit),
        Operand::Vector(parts) => parts.iter().for_each(|part| visit_registers(part, visit)),
        Operand::Pair(parts) => parts.iter().for_each(|part| visit_registers(part, visit)),
        _ => {}
    }
}
