//! Arithmetic on slices for GGUF language models, with the same bits on every instruction set.
//!
//! A [`Kernels`] value names an instruction set that this CPU has, and its methods are the
//! kernels. They do no I/O, start no threads and allocate nothing.
//!
//! ```
//! use nibmul_kernels::{Format, Grid, Input, Kernels, Matrix};
//!
//! let kernels = Kernels::best();
//! // One Q8_0 row: a factor of 1.0 in half precision, then 32 codes of 2.
//! let row = [&[0x00, 0x3c][..], &[2; 32]].concat();
//! let encoding = Format::Q8_0.encoding();
//! let mut encoded = vec![0; encoding.words(32)];
//! kernels.encode(encoding, &[127.0; 32], &mut encoded);
//!
//! let mut out = [0.0];
//! let (matrix, input) = (Matrix::new(Format::Q8_0, 32, &row), Input::new(encoding, 32, &encoded));
//! kernels.matmul(matrix, input, Grid::new(&mut out, 1));
//! assert_eq!(out, [32.0 * 2.0 * 127.0]);
//! ```
//!
//! `scalar` defines every result. `simd` holds the tiling, written once over the vector
//! operations and inner loops that `x86` and `arm` supply.

#![warn(missing_docs)]
// Kernels index several arrays by one counter, and rely on such loops being unrolled.
#![allow(clippy::needless_range_loop)]

#[cfg(not(target_endian = "little"))]
compile_error!("the kernels read little-endian blocks in place");

#[cfg(target_arch = "aarch64")]
mod arm;
mod attend;
mod attention;
mod encoding;
mod format;
mod grid;
mod matrix;
mod ops;
mod quantize;
mod rope;
mod scalar;
mod set;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod simd;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use attention::{CacheType, KvHead, LatentHead};
pub use encoding::{Encoding, Input};
pub use format::Format;
pub use grid::Grid;
pub use matrix::Matrix;
pub use ops::Activation;
pub use rope::{Pairing, Rope};
pub use scalar::math::{exp, sigmoid};
pub use set::Kernels;
