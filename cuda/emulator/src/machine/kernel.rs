//! A kernel as the machine runs it.

use super::{Predicate, Registers, Segments, Spaces};
use crate::Result;

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub instructions: Vec<Instruction>,
    /// The PTX line and the mnemonic of each instruction, for messages.
    pub origins: Vec<(u32, Box<str>)>,
    pub rows: usize,
    /// The rows below this may be read before they are written, so each block poisons them.
    pub lasting_rows: usize,
    pub constants: Vec<(usize, u32)>,
    pub specials: Vec<(usize, Special)>,
    pub parameters: Segments,
    pub shared: Segments,
    pub max_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
}

impl Kernel {
    pub fn place(&self, instruction: usize) -> String {
        let (line, mnemonic) = &self.origins[instruction];
        format!("PTX line {line} ({mnemonic})")
    }
}

pub struct Instruction {
    pub guard: Option<Predicate>,
    /// The row of masks that name the lanes which must execute this together.
    pub members: Option<usize>,
    pub action: Action,
}

type Compute = dyn Fn(&mut Registers, u32) + Send + Sync;
type Effect = dyn Fn(&mut Registers, &mut Spaces, u32) -> Result + Send + Sync;

/// The closures take the mask of the lanes that execute.
pub enum Action {
    Compute(Box<Compute>),
    /// Touches memory or can fault.
    Effect(Box<Effect>),
    Branch(usize),
    Barrier(Option<Reduction>),
    Exit,
}

/// `bar.red.or`, which tells every thread whether any has voted.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub destination: usize,
    pub vote: Predicate,
}

/// A special register. The number is the axis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
}

impl Special {
    pub fn named(name: &str) -> Option<Self> {
        let (vector, axis) = name.split_once('.')?;
        let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
        match vector {
            "%tid" => Some(Self::Thread(axis)),
            "%ntid" => Some(Self::BlockSize(axis)),
            "%ctaid" => Some(Self::Block(axis)),
            "%nctaid" => Some(Self::GridSize(axis)),
            _ => None,
        }
    }
}
