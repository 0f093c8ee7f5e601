//! NEON. The three sets share their vector operations, and each has its own inner loop.

mod dotprod_dot;
mod i8mm_dot;
mod neon;
mod neon_dot;

pub use neon::{Dotprod, I8mm, Neon};
