//! Everything that differs between operating systems, behind one interface.

mod file;
mod interrupt;
mod limits;
mod machine;
mod memory;
mod signals;

pub use file::*;
pub use interrupt::Interrupt;
pub use machine::*;
pub use memory::*;
pub use signals::*;
