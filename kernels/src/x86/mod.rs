//! AVX2 and AVX-512. Each set has its vector operations in one file and its inner loop in another.

mod avx2;
mod avx2_dot;
mod avx512;
mod avx512_dot;
mod look_up;

pub use avx2::Avx2;
pub use avx512::Avx512;
