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

use super::decoder::{Decoder, compute, effect, unknown_form};
use super::integer::element;
use super::narrow_float::format_of;
use super::rounding::{BRAIN, Format, HALF, Rounding};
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
        a_element: impl Fn(u32, u32) -> T,
        b_element: impl Fn(u32, u32) -> T,
    ) -> [[T; LANES]; 4]
    where
        T: Copy + Default + AddAssign + Mul<Output = T>,
    {
        let height = self.a.len() / self.b.len();
        let mut sums = [[[T::default(); 8]; 8]; 2];
        for (a_tiles, &b_tile) in self.a.chunks(height).zip(&self.b) {
            // By element, word and column.
            let mut b = [[[T::default(); 8]; 4]; N];
            for (b, by_lane) in b.iter_mut().zip(&unpack::<T, N>(registers.row(b_tile), &b_element))
            {
                for (lane, &element) in by_lane.iter().enumerate() {
                    b[lane % 4][lane / 4] = element;
                }
            }
            for (sums, &a_tile) in sums.iter_mut().zip(a_tiles) {
                let a = unpack::<T, N>(registers.row(a_tile), &a_element);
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
    if layouts != ("row", "col") || result != addend {
        return unknown_form();
    }
    let is_byte = |element: Type| element.is_integer() && element.bits() == 8;
    if result == Type::Signed(32) && is_byte(a) && is_byte(b) {
        let (height, depth, target) = match shape {
            "m8n8k16" => (1, 1, 75),
            "m16n8k16" => (2, 1, 80),
            "m16n8k32" => (2, 2, 80),
            _ => return unknown_form(),
        };
        d.needs_target(target)?;
        let saturates = d.flag("satfinite");
        let fragments = Fragments::decode(d, height, depth, 2 * height)?;
        return multiply_bytes(fragments, [a, b].map(Type::is_signed), saturates);
    }
    let (Some(format), (Type::F32, Type::F16 | Type::Bf16) | (Type::F16, Type::F16), true) =
        (format_of(a), (result, a), a == b)
    else {
        return unknown_form();
    };
    let depth = match shape {
        "m16n8k8" => 1,
        "m16n8k16" => 2,
        _ => return unknown_form(),
    };
    d.needs_target(if depth == 2 || format == BRAIN { 80 } else { 75 })?;
    multiply_floats(Fragments::decode(d, 2, depth, result.bytes())?, format, result)
}

fn multiply_bytes(fragments: Fragments, signed: [bool; 2], saturates: bool) -> Result<Action> {
    compute(move |registers, _| {
        let [a, b] = signed.map(|signed| move |word, index| element::<8>(word, index, signed));
        let product = fragments.product::<i32, 4>(registers, a, b);
        fragments.accumulate(registers, |register, lane, c| match saturates {
            true => product[register][lane].saturating_add(c as i32) as u32,
            false => product[register][lane].wrapping_add(c as i32) as u32,
        });
    })
}

/// The manual leaves the order and the rounding of the sum open. This rounds once.
fn multiply_floats(fragments: Fragments, format: Format, result: Type) -> Result<Action> {
    compute(move |registers, _| {
        let widen = |word: u32, index: u32| f64::from(format.widen(word >> (16 * index) & 0xffff));
        let product = fragments.product::<f64, 2>(registers, widen, widen);
        if result == Type::F32 {
            return fragments.accumulate(registers, |register, lane, c| {
                let sum = product[register][lane] + f64::from(f32::from_bits(c));
                (sum as f32).to_register() as u32
            });
        }
        fragments.accumulate(registers, |register, lane, c| {
            let sum = |index: u32| product[2 * register + index as usize][lane] + widen(c, index);
            HALF.round(sum(0), Rounding::Nearest) | HALF.round(sum(1), Rounding::Nearest) << 16
        });
    })
}

/// Lanes `8 * tile` and the seven after it give the addresses of a tile's rows.
pub fn load(d: &mut Decoder) -> Result<Action> {
    d.needs_target(75)?;
    d.needs_whole_warp()?;
    d.required(&["m8n8"])?;
    d.required(&["b16"])?;
    let count = match d.required(&["x1", "x2", "x4"])? {
        "x1" => 1,
        "x2" => 2,
        _ => 4,
    };
    let transposes = d.flag("trans");
    let space = d.space();
    if !matches!(space, Space::Shared | Space::Generic) {
        return unknown_form();
    }
    let destinations = d.destinations(count, WORD)?;
    let mut address = d.address(space)?;
    if space == Space::Generic {
        address = address.within(Space::Shared);
    }
    // On sm_75 every lane's address must be valid, even those that no tile uses.
    let checks_all = d.operands.module.target == 75;
    effect(move |registers, spaces, lanes| {
        let addresses = address.read(registers);
        let used = u32::MAX >> (32 - 8 * count);
        let mut rows = [[0u16; 8]; LANES];
        spaces.access::<16>(
            Space::Shared,
            Access::ReadForWarp,
            &addresses,
            used,
            |lane, bytes| {
                rows[lane] = from_fn(|i| u16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]));
            },
        )?;
        if checks_all && used != lanes {
            spaces.access::<16>(Space::Shared, Access::Probe, &addresses, !used, |_, _| {})?;
        }
        for (destination, tile) in destinations.iter().zip(rows.chunks_exact(8)) {
            let at = |row: usize, column: usize| {
                u32::from(if transposes { tile[column][row] } else { tile[row][column] })
            };
            registers.write(destination.row, lanes, |lane| {
                at(lane / 4, 2 * (lane % 4)) | at(lane / 4, 2 * (lane % 4) + 1) << 16
            });
        }
        Ok(())
    })
}
