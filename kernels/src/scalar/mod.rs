//! The specification. Every other kernel set must give these bits, so this code stays plain.

pub mod attention;
pub mod delta;
pub mod encode;
pub mod float_matmul;
pub mod math;
pub mod matmul;
pub mod vector;
