//! Feeding two sequences to an operation that appends, in batches of any size.

use fastrand::Rng;
use nibmul_cuda::Span;

/// Batches that take two sequences of `len` tokens to their ends, with spans of up to `longest`.
pub fn batches(rng: &mut Rng, len: usize, longest: usize) -> Vec<Vec<Span>> {
    let (mut positions, mut batches) = ([0; 2], Vec::new());
    while positions != [len; 2] {
        let (mut first, mut spans) = (0, Vec::new());
        for sequence in [1, 0] {
            let most = if rng.u8(..3) == 0 { longest } else { 1 };
            let tokens = rng.usize(0..=most).min(len - positions[sequence]) as u32;
            let position = positions[sequence] as u32;
            spans.extend((tokens > 0).then_some(Span {
                first,
                tokens,
                position,
                sequence: sequence as u32,
            }));
            first += tokens;
            positions[sequence] += tokens as usize;
        }
        batches.extend((first > 0).then_some(spans));
    }
    batches
}

/// For each token of a batch, its row among those of both sequences.
pub fn rows(spans: &[Span], len: usize) -> Vec<usize> {
    let rows_of = |span: &Span| {
        (span.sequence as usize * len + span.position as usize..).take(span.tokens as usize)
    };
    spans.iter().flat_map(rows_of).collect()
}

/// Some rows of `values`, which has a row for each token of both sequences.
pub fn gather(values: &[f32], len: usize, rows: &[usize]) -> Vec<f32> {
    let width = values.len() / (2 * len);
    rows.iter().flat_map(|row| &values[row * width..][..width]).copied().collect()
}

pub fn scatter(values: &mut [f32], rows: &[usize], results: &[f32]) {
    let width = results.len() / rows.len();
    for (row, result) in rows.iter().zip(results.chunks(width)) {
        values[row * width..][..width].copy_from_slice(result);
    }
}
