//! Everything that differs between operating systems, behind one interface.

mod file;
mod limits;
mod machine;
mod memory;

pub use file::*;
pub use machine::*;
pub use memory::*;
