//! `mma` and `ldmatrix`.
//!
//! The layouts follow the PTX manual's "Matrix Fragments for mma" and "ldmatrix" sections, and
//! agree with CUTLASS's `mma_traits_sm80.hpp` and `copy_traits_sm75.hpp`.
//!
//! Every fragment is made of tiles of 8 rows by 4 words, one register to a tile, in which lane
//! `4 * row + word` holds that word of that row. A's registers go down the rows, then along k.
//! B is transposed, and its registers go along k. In C and D a lane holds columns `2 * word` and
//! `2 * word + 1`, first of the upper 8 rows and then of the lower.

use std::array::from_fn;
use std::ops::{AddAssign, Mul};

use super::decoder::{Decoder, Shareable, compute, effect, unknown_form};
use super::halves::{from_bf16, from_f16};
use super::integer::element;
use crate::Result;
use crate::machine::{ALL_LANES, Access, Action, LANES, Lane, Registers, Row};
use crate::ptx::{Space, Type};

const WORD: Type = Type::Bits(32);

/// The rows of the registers of D = A × B + C.
struct Fragments {
    d: Vec<usize>,
    a: Vec<usize>,
    b: Vec<usize>,
    c: Vec<usize>,
}

impl Fragments {
    /// `height` and `depth` count A's tiles down and along.
    fn decode(d: &mut Decoder, height: usize, depth: usize, sums: usize) -> Result<Self> {
        Ok(Self {
            d: d.destinations(sums, WORD)?.iter().map(|place| place.row).collect(),
            a: d.sources(height * depth, WORD)?,
            b: d.sources(depth, WORD)?,
            c: d.sources(sums, WORD)?,
        })
    }

    /// A × B, in the layout of D. A word holds `N` elements.
    fn product<T, const N: usize>(
        &self,
        registers: &Registers,
        element: impl Fn(u32, u32) -> T,
    ) -> [[T; LANES]; 4]
    where
        T: Copy + Default + AddAssign + Mul<Output = T>,
    {
        let height = self.a.len() / self.b.len();
        let mut sums = [[[T::default(); 8]; 8]; 2];
        for (a_tiles, &b_tile) in self.a.chunks(height).zip(&self.b) {
            // By element, word and column.
            let mut b = [[[T::default(); 8]; 4]; N];
            for (b, by_lane) in b.iter_mut().zip(&unpack::<T, N>(registers.row(b_tile), &element)) {
                for (lane, &element) in by_lane.iter().enumerate() {
                    b[lane % 4][lane / 4] = element;
                }
            }
            for (sums, &a_tile) in sums.iter_mut().zip(a_tiles) {
                let a = unpack::<T, N>(registers.row(a_tile), &element);
                for (row, sums) in sums.iter_mut().enumerate() {
                    let mut running = *sums;
                    for (a, b) in a.iter().zip(&b) {
                        for (&a, b) in a[4 * row..][..4].iter().zip(b) {
                            running.iter_mut().zip(b).for_each(|(sum, &b)| *sum += a * b);
                        }
                    }
                    *sums = running;
                }
            }
        }
        let mut product = [[T::default(); LANES]; 4];
        for ([even, odd], sums) in product.as_chunks_mut().0.iter_mut().zip(&sums) {
            for (lane, pair) in sums.as_flattened().as_chunks().0.iter().enumerate() {
                [even[lane], odd[lane]] = *pair;
            }
        }
        product
    }

    /// Sets each register of D from its number, a lane and that lane's C.
    fn accumulate(&self, registers: &mut Registers, sum: impl Fn(usize, usize, u32) -> u32) {
        let mut results: [Row; 4] = [[0; LANES]; 4];
        for (register, (result, &c)) in results.iter_mut().zip(&self.c).enumerate() {
            for (lane, (result, &c)) in result.iter_mut().zip(registers.row(c)).enumerate() {
                *result = sum(register, lane, c);
            }
        }
        for (&d, result) in self.d.iter().zip(&results) {
            registers.set_row(d, ALL_LANES, result);
        }
    }
}

/// A tile's elements, by their place in a word and then by lane.
#[inline(always)]
fn unpack<T: Copy + Default, const N: usize>(
    words: &Row,
    element: impl Fn(u32, u32) -> T,
) -> [[T; LANES]; N] {
    let mut elements = [[T::default(); LANES]; N];
    for (index, elements) in (0..).zip(&mut elements) {
        elements.iter_mut().zip(words).for_each(|(slot, &word)| *slot = element(word, index));
    }
    elements
}

pub fn multiply(d: &mut Decoder) -> Result<Action> {
    d.needs_whole_warp()?;
    let shape = d.required(&["m8n8k16", "m16n8k8", "m16n8k16", "m16n8k32"])?;
    let layouts = (d.required(&["row", "col"])?, d.required(&["row", "col"])?);
    let [result, a, b, addend] = [d.data_type()?, d.data_type()?, d.data_type()?, d.data_type()?];
    let (height, depth, target) = match (shape, result, a) {
        _ if layouts != ("row", "col") || result != addend || a != b => return unknown_form(),
        ("m8n8k16", Type::Signed(32), Type::Signed(8)) => (1, 1, 75),
        ("m16n8k16", Type::Signed(32), Type::Signed(8)) => (2, 1, 80),
        ("m16n8k32", Type::Signed(32), Type::Signed(8)) => (2, 2, 80),
        ("m16n8k8", Type::F32, Type::F16) => (2, 1, 75),
        ("m16n8k16", Type::F32, Type::F16 | Type::Bf16) => (2, 2, 80),
        _ => return unknown_form(),
    };
    d.needs_target(target)?;
    let fragments = Fragments::decode(d, height, depth, 2 * height)?;
    match a {
        Type::F16 => multiply_floats(fragments, from_f16),
        Type::Bf16 => multiply_floats(fragments, from_bf16),
        _ => multiply_bytes(fragments),
    }
}

fn multiply_bytes(fragments: Fragments) -> Result<Action> {
    compute(move |registers, _| {
        let product = fragments.product::<i32, 4>(registers, element::<8>);
        fragments.accumulate(registers, |register, lane, c| {
            product[register][lane].wrapping_add(c as i32) as u32
        });
    })
}

/// The manual leaves the order and the rounding of the sum open. This rounds once.
fn multiply_floats(fragments: Fragments, widen: impl Fn(u16) -> f32 + Shareable) -> Result<Action> {
    compute(move |registers, _| {
        let element = |word: u32, index: u32| f64::from(widen((word >> (16 * index)) as u16));
        let product = fragments.product::<f64, 2>(registers, element);
        fragments.accumulate(registers, |register, lane, c| {
            let sum = product[register][lane] + f64::from(f32::from_bits(c));
            (sum as f32).to_register() as u32
        });
    })
}

/// Lanes `8 * tile` and the seven after it give the addresses of a tile's rows.
pub fn load(d: &mut Decoder) -> Result<Action> {
    d.needs_whole_warp()?;
    d.all(&["m8n8", "x4", "shared", "b16"])?;
    let destinations = d.destinations(4, WORD)?;
    let address = d.address(Space::Shared)?;
    effect(move |registers, spaces, lanes| {
        let (addresses, mut rows) = (address.read(registers), [[0u32; 4]; LANES]);
        spaces.access::<16>(
            Space::Shared,
            Access::ReadForWarp,
            &addresses,
            lanes,
            |lane, bytes| {
                rows[lane] = from_fn(|word| u32::from_le_bytes(bytes.as_chunks().0[word]));
            },
        )?;
        for (destination, tile) in destinations.iter().zip(rows.chunks_exact(8)) {
            registers.write(destination.row, lanes, |lane| tile[lane / 4][lane % 4]);
        }
        Ok(())
    })
}
