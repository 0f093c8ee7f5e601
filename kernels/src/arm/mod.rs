//! NEON. The three sets share their vector operations, and each has its own inner loop.
//!
//! The multiplications are `asm!` without `pure`, which keeps them in the order written. Given a
//! free hand, the compiler starts so many at once that it has to spill the sums.

mod dotprod_dot;
mod i8mm_dot;
mod neon;
mod neon_dot;

pub use neon::{Dotprod, I8mm, Neon};
