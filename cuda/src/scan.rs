//! Launching `kernels/scan.cu`.

use crate::launch::Shape;
use crate::spans::Batch;
use crate::{Gpu, Region, Variant, raw};

const BLOCK_COLUMNS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum ScanRule {
    /// Each head adds this much of its value to its result.
    Mamba {
        skips: Region,
    },
    Kda {
        lower_bound: f32,
        epsilon: f32,
    },
}

/// One layer's recurrence. Neighbouring heads share a query and a key.
#[derive(Clone, Copy, Debug)]
pub struct Scan {
    pub heads: usize,
    pub key_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub rule: ScanRule,
    pub decay_rates: Region,
    pub decay_biases: Region,
    /// Starts with the first sequence's state. Each next one is `stride` floats further on.
    pub states: Region,
    pub stride: usize,
}

impl Scan {
    pub const KEY_SIZES: [usize; 2] = [32, 128];
}

impl Gpu {
    /// Advances each span's state.
    pub fn scan(
        &mut self,
        scan: &Scan,
        [queries, keys, values, decays, rates]: [Region; 5],
        out: Region,
    ) {
        let owner = self.owner;
        let &Scan { heads, key_heads, key_size, value_size, stride, .. } = scan;
        assert!(Scan::KEY_SIZES.contains(&key_size) && heads.is_multiple_of(key_heads));
        let runs = value_size.div_ceil(BLOCK_COLUMNS);
        let batch @ Batch { tokens, sequences, .. } = self.spans.batch();
        let width = heads * value_size;
        let (skips, lower_bound, epsilon, decay_count) = match scan.rule {
            ScanRule::Mamba { skips } => (owner.words(skips, heads), 0.0, 0.0, heads),
            ScanRule::Kda { lower_bound, epsilon } => (0, lower_bound, epsilon, heads * key_size),
        };
        let state_words =
            sequences.saturating_sub(1) * stride + heads * runs * BLOCK_COLUMNS * key_size;
        let job = raw::Scan {
            queries: owner.words(queries, tokens * key_heads * key_size),
            keys: owner.words(keys, tokens * key_heads * key_size),
            values: owner.words(values, tokens * width),
            decays: owner.words(decays, tokens * decay_count),
            rates: owner.words(rates, tokens * heads),
            out: owner.words(out, tokens * width),
            decay_rates: owner.words(scan.decay_rates, heads),
            decay_biases: owner.words(scan.decay_biases, decay_count),
            skips,
            spans: batch.address,
            states: owner.words(scan.states, state_words),
            sequence_len: stride as u64,
            lower_bound,
            epsilon,
            heads: heads as i32,
            key_heads: key_heads as i32,
            key_size: key_size as i32,
            value_size: value_size as i32,
        };
        let kernel = if key_size == 32 { c"scan_32" } else { c"scan_128" };
        let grid = [runs, batch.spans, heads];
        let shape = match self.variants.has(Variant::PlainRecurrence) {
            true => Shape::variant(c"plain_scan", grid, BLOCK_COLUMNS),
            false => Shape::new(kernel, grid, 128),
        };
        self.pending.push(shape, &job);
    }
}
