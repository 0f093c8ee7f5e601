//! Each GPU kernel against the CPU's scalar kernels.
//!
//! They need a driver, real or emulated, so they run only with `--ignored`.

mod attention;
mod delta;
mod experts;
mod indexer;
mod passes;
#[allow(dead_code, reason = "the CPU's tests use the rest")]
#[path = "../../../kernels/tests/properties/problems.rs"]
mod problems;
mod products;
mod rig;
mod trials;
