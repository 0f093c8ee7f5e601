//! The emulator's own tests, on small hand-written PTX.

mod arithmetic;
mod c_functions;
mod dependent_launch;
mod faults;
mod harness;
mod limits;
mod matrices;
mod programs;
mod streams;
