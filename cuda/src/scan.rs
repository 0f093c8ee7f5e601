//! Launching `kernels/scan.cu`.

use crate::attention::tokens_and_sequences;
use crate::launch::Shape;
use crate::{Gpu, Region, Span, raw};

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
    /// Advances each span's state. `spans` are also on the GPU.
    pub fn scan(
        &mut self,
        scan: &Scan,
        (spans, spans_on_gpu): (&[Span], Region),
        [queries, keys, values, decays, rates]: [Region; 5],
        out: Region,
    ) {
        let &Scan { heads, key_heads, key_size, value_size, stride, .. } = scan;
        assert!(Scan::KEY_SIZES.contains(&key_size) && value_size.is_multiple_of(BLOCK_COLUMNS));
        assert!(heads.is_multiple_of(key_heads));
        let ((tokens, sequences), width) = (tokens_and_sequences(spans), heads * value_size);
        let (skips, lower_bound, epsilon, decay_count) = match scan.rule {
            ScanRule::Mamba { skips } => (skips.holding_words(heads), 0.0, 0.0, heads),
            ScanRule::Kda { lower_bound, epsilon } => (0, lower_bound, epsilon, heads * key_size),
        };
        let state_words = sequences.saturating_sub(1) * stride + width * key_size;
        let job = raw::Scan {
            queries: queries.holding_words(tokens * key_heads * key_size),
            keys: keys.holding_words(tokens * key_heads * key_size),
            values: values.holding_words(tokens * width),
            decays: decays.holding_words(tokens * decay_count),
            rates: rates.holding_words(tokens * heads),
            out: out.holding_words(tokens * width),
            decay_rates: scan.decay_rates.holding_words(heads),
            decay_biases: scan.decay_biases.holding_words(decay_count),
            skips,
            spans: spans_on_gpu.holding(size_of_val(spans)),
            states: scan.states.holding_words(state_words),
            sequence_len: stride as u64,
            lower_bound,
            epsilon,
            heads: heads as i32,
            key_heads: key_heads as i32,
            value_size: value_size as i32,
            unused: 0,
        };
        let kernel = if key_size == 32 { c"scan_32" } else { c"scan_128" };
        self.pending.push(Shape::new(kernel, [width / BLOCK_COLUMNS, spans.len(), 1], 128), &job);
    }
}
