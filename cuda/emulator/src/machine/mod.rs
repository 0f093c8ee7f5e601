//! The emulated GPU: runs a decoded kernel one block at a time, and each warp from barrier to
//! barrier.

mod grid;
mod kernel;
mod memory;
mod overlap;
mod races;
mod registers;
mod segments;
mod spaces;
mod stores;
mod warp;

pub use grid::{Shape, run};
pub use kernel::{Action, Instruction, Kernel, Reduction, Special};
pub use memory::Memory;
pub use races::Access;
pub use registers::{ALL_LANES, LANES, Lane, Predicate, Registers, Row, each_lane};
pub use segments::Segments;
pub use spaces::{AsyncCopy, Spaces};
pub use stores::Stores;

/// What new memory holds: a NaN in every floating-point format.
pub const POISON_BYTE: u8 = 0xff;
/// What an undefined register holds: a NaN as a float or as two halves, and a wild index.
pub const POISON_WORD: u32 = 0x7fff_7fff;
