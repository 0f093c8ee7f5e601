//! The syntax of PTX: text in, statements with resolved registers out.

mod body;
mod module;
mod tokens;

use std::collections::HashMap;

pub use module::parse;

#[derive(Default)]
pub struct Module<'a> {
    /// The ISA's major and minor version.
    pub version: (u32, u32),
    /// 80 for `sm_80`.
    pub target: u32,
    pub variables: Vec<Variable<'a>>,
    pub entries: Vec<Entry<'a>>,
}

#[derive(Default)]
pub struct Entry<'a> {
    pub name: &'a str,
    /// The parameters in order, then the shared variables.
    pub variables: Vec<Variable<'a>>,
    pub max_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    /// The type of each register, by its number.
    pub registers: Vec<Type>,
    pub statements: Vec<Statement<'a>>,
    /// The scope around each `{ }` scope. Scope 0 is the kernel's body.
    pub enclosing_scopes: Vec<Option<usize>>,
    /// The statement that each scope's labels stand before.
    pub labels: HashMap<(usize, &'a str), usize>,
}

impl<'a> Entry<'a> {
    pub fn label(&self, scope: usize, name: &'a str) -> Option<usize> {
        std::iter::successors(Some(scope), |&scope| self.enclosing_scopes[scope])
            .find_map(|scope| self.labels.get(&(scope, name)).copied())
    }
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub alignment: usize,
    /// In bytes. Dynamic shared memory has none until the launch.
    pub size: Option<usize>,
    pub initial: Vec<u8>,
}

pub struct Statement<'a> {
    pub line: u32,
    pub scope: usize,
    pub guard: Option<Operand<'a>>,
    /// The opcode with its modifiers, such as `ld.global.u32`.
    pub mnemonic: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Register(usize),
    /// `!p`
    Negated(usize),
    Integer(u64),
    Single(u32),
    Double(u64),
    /// A variable, a label or a special register, with an offset.
    Name(&'a str, u64),
    /// `[base+offset]`
    Address(Box<Operand<'a>>, u64),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `d|p`
    Pair(Box<[Operand<'a>; 2]>),
    /// `_`
    Sink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Global,
    Shared,
    Param,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "shared" => Self::Shared,
            "param" => Self::Param,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Predicate,
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    F16,
    Bf16,
    F32,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "f32" => Self::F32,
            _ => match name.split_at_checked(1)? {
                ("b", bits @ ("8" | "16" | "32" | "64")) => Self::Bits(bits.parse().ok()?),
                ("u", bits @ ("8" | "16" | "32" | "64")) => Self::Unsigned(bits.parse().ok()?),
                ("s", bits @ ("8" | "16" | "32" | "64")) => Self::Signed(bits.parse().ok()?),
                _ => return None,
            },
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Bits(bits) | Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Signed(_) | Self::Unsigned(_))
    }
}
