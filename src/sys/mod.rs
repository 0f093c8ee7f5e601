//! Everything that differs between operating systems, behind one interface.

mod file;

pub use file::*;
