//! Everything that differs between operating systems, behind one interface.

mod file;
mod interrupt;
mod limits;
mod machine;
mod memory;
mod numa;
mod signals;

pub use file::*;
pub use interrupt::Interrupt;
pub use machine::*;
pub use memory::*;
pub use numa::{Node, numa_nodes};
pub use signals::*;
