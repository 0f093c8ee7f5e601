//! Each format's quantizer: which grids it can store, and how its codes are packed.

use half::f16;

use super::lanes::{LANES, LARGEST, Lanes, lanes};
use super::search::{Best, Grid, SubBlocks};
use crate::format::Half;
use crate::format::q4_k::{Factors, Q4K};
use crate::format::q5_0::{FiveBitCodes, Q5_0, Q5_1};
use crate::format::q5_k::Q5K;
use crate::format::q6_k::Q6K;
use crate::format::q8_0::Q8_0;

/// The nearest finite half. Subnormals are coarse, and a factor that fell short would clip the
/// largest weights, so those round away from zero.
fn factor(value: f32) -> Half {
    let mut half = f16::from_f32(value.clamp(-LARGEST, LARGEST));
    if !half.is_normal() && half.to_f32().abs() < value.abs() {
        half = f16::from_bits(half.to_bits() + 1);
    }
    bytemuck::cast(half.to_le_bytes())
}

#[inline(always)]
fn factors(values: Lanes) -> ([Half; LANES], Lanes) {
    let halves = values.0.map(factor);
    (halves, lanes!(i => halves[i].get()))
}

/// The low four bits of `low` and of `high`, side by side.
#[inline(always)]
fn nibbles<const N: usize>(low: &[u8], high: &[u8]) -> [u8; N] {
    let mut bytes = [0; N];
    for (byte, (low, high)) in bytes.iter_mut().zip(low.iter().zip(high)) {
        *byte = low & 15 | high << 4;
    }
    bytes
}

#[inline(always)]
fn five_bit_codes(codes: &[u8; 32]) -> FiveBitCodes {
    let high = (0..32).fold(0, |high, i| high | u32::from(codes[i] >> 4) << i);
    FiveBitCodes { high: high.to_le_bytes(), nibbles: nibbles(&codes[..16], &codes[16..]) }
}

#[inline(always)]
pub fn q8_0(values: &[f32], blocks: &mut [Q8_0]) {
    for (values, blocks) in values.chunks(32 * LANES).zip(blocks.chunks_mut(LANES)) {
        // Kernels negate codes, so -128 is left out.
        let weights = SubBlocks::<32, -127, 127>::new(values);
        let (d, scale) = factors(weights.fit_scale(&[127.0, 126.0, 125.0, 124.0]));
        for ((block, d), codes) in blocks.iter_mut().zip(d).zip(weights.codes(Grid::centred(scale)))
        {
            *block = Q8_0 { d, codes: codes.map(|code| code.wrapping_sub(127) as i8) };
        }
    }
}

#[inline(always)]
pub fn q5_0(values: &[f32], blocks: &mut [Q5_0]) {
    const ENDS: [f32; 10] = [-16.0, -16.9, -16.6, -16.3, -15.7, -15.35, -15.0, -14.7, -14.4, -14.0];
    for (values, blocks) in values.chunks(32 * LANES).zip(blocks.chunks_mut(LANES)) {
        let weights = SubBlocks::<32, -16, 15>::new(values);
        let (d, scale) = factors(weights.fit_scale(&ENDS));
        for ((block, d), codes) in blocks.iter_mut().zip(d).zip(weights.codes(Grid::centred(scale)))
        {
            *block = Q5_0 { d, codes: five_bit_codes(&codes) };
        }
    }
}

#[inline(always)]
pub fn q5_1(values: &[f32], blocks: &mut [Q5_1]) {
    for (values, blocks) in values.chunks(32 * LANES).zip(blocks.chunks_mut(LANES)) {
        let weights = SubBlocks::<32, 0, 31>::new(values);
        let grid = weights.fit_grid(LARGEST);
        let ((d, scale), (min, offset)) = (factors(grid.scale), factors(grid.offset));
        let codes = weights.codes(Grid { scale, offset });
        for (i, block) in blocks.iter_mut().enumerate() {
            *block = Q5_1 { d: d[i], min: min[i], codes: five_bit_codes(&codes[i]) };
        }
    }
}

/// The factors and codes of a Q4_K or Q5_K block.
#[inline(always)]
fn six_bit_grids<const HIGH: i32>(values: &[f32]) -> (Factors, [[u8; 32]; LANES]) {
    let weights = SubBlocks::<32, 0, HIGH>::new(values);
    let ideal = weights.fit_grid(0.0);
    let d = factor(ideal.scale.largest() / 63.0);
    let dmin = factor((ideal.offset * -1.0).largest() / 63.0);
    let (scale_unit, offset_unit) = (Lanes::from(d.get()), Lanes::from(-dmin.get()));
    let (per_scale, per_offset) = (scale_unit.inverse(), offset_unit.inverse());

    // Of the storable grids around the ideal one, those that keep the mean weight's code.
    let mean_code = (weights.sum / 32.0 - ideal.offset) * ideal.scale.inverse();
    let mut best = Best::new();
    for scale_nudge in [-0.5, 0.5] {
        let scale = (ideal.scale * per_scale + scale_nudge).round_within(0.0, 63.0) * scale_unit;
        let min = (ideal.offset + (ideal.scale - scale) * mean_code) * per_offset;
        for min_nudge in [-0.5, 0.5] {
            let offset = (min + min_nudge).round_within(0.0, 63.0) * offset_unit;
            let grid = Grid { scale, offset };
            best.offer(grid, weights.squared_error(grid));
        }
    }

    let scales = (best.grid.scale * per_scale).round_within(0.0, 63.0).0.map(|scale| scale as u8);
    let mins = (best.grid.offset * per_offset).round_within(0.0, 63.0).0.map(|min| min as u8);
    let mut packed = [0; 12];
    for i in 0..4 {
        packed[i] = scales[i] | scales[i + 4] >> 4 << 6;
        packed[i + 4] = mins[i] | mins[i + 4] >> 4 << 6;
        packed[i + 8] = scales[i + 4] & 15 | mins[i + 4] << 4;
    }
    (Factors { d, dmin, packed }, weights.codes(best.grid))
}

#[inline(always)]
fn paired_nibbles(codes: &[[u8; 32]; LANES]) -> [[u8; 32]; 4] {
    [0, 2, 4, 6].map(|sub| nibbles(&codes[sub], &codes[sub + 1]))
}

#[inline(always)]
pub fn q4_k(values: &[f32], blocks: &mut [Q4K]) {
    for (values, block) in values.chunks_exact(256).zip(blocks) {
        let (factors, codes) = six_bit_grids::<15>(values);
        *block = Q4K { factors, nibbles: paired_nibbles(&codes) };
    }
}

#[inline(always)]
pub fn q5_k(values: &[f32], blocks: &mut [Q5K]) {
    for (values, block) in values.chunks_exact(256).zip(blocks) {
        let (factors, codes) = six_bit_grids::<31>(values);
        let mut high = [0; 32];
        for (sub, codes) in codes.iter().enumerate() {
            for (high, code) in high.iter_mut().zip(codes) {
                *high |= code >> 4 << sub;
            }
        }
        *block = Q5K { factors, high, nibbles: paired_nibbles(&codes) };
    }
}

/// Rounding a fitted scale to eight bits would undo the fit, so this tries stored scales directly.
#[inline(always)]
pub fn q6_k(values: &[f32], blocks: &mut [Q6K]) {
    /// The scale of the widest sub-block, which leaves it room to search upwards too.
    const WIDEST: f32 = 120.0;
    for (values, block) in values.chunks_exact(256).zip(blocks) {
        let halves = [SubBlocks::<16, -32, 31>::new(values), SubBlocks::new(&values[128..])];
        let extreme = halves[0].extreme().abs().max(halves[1].extreme().abs()).largest();
        block.d = factor(extreme / (32.0 * WIDEST));
        let unit = Lanes::from(block.d.get());
        for (half, weights) in halves.iter().enumerate() {
            let tight = weights.extreme() * unit.inverse() / -32.0;
            let outwards = tight.if_below(0.0, (-1.0).into(), 1.0.into());
            let mut best = Best::new();
            for nudge in -2..12 {
                let scale = (tight + outwards * nudge as f32).round_within(-128.0, 127.0);
                let grid = Grid::centred(scale * unit);
                best.offer(grid, weights.squared_error(grid));
            }
            let scales = (best.grid.scale * unit.inverse()).round_within(-128.0, 127.0);
            block.scales[LANES * half..][..LANES].copy_from_slice(&scales.0.map(|s| s as i8));
            let codes = weights.codes(best.grid);
            let codes = codes.as_flattened();
            block.nibbles[half] = nibbles(&codes[..64], &codes[64..]);
            for (i, high) in block.high[half].iter_mut().enumerate() {
                *high = (0..4).fold(0, |high, run| high | codes[32 * run + i] >> 4 << (2 * run));
            }
        }
    }
}
