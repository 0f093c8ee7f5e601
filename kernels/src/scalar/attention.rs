//! Attention, one query and one piece at a time.

use std::ops::Range;

use half::f16;

use super::vector::exponentiate;
use crate::KvHead;
use crate::attention::{KEY_TILE, PIECE, Partial, pieces, within_piece};

pub fn attend(
    head: KvHead<'_>,
    queries: &[f32],
    visible: &[Range<usize>],
    scale: f32,
    out: &mut [f32],
) {
    let size = head.size;
    for ((query, visible), out) in queries.chunks(size).zip(visible).zip(out.chunks_mut(size)) {
        let mut softmax = Partial::EMPTY;
        for piece in pieces(visible) {
            let (keys, values) = head.piece(piece);
            let mut weights = [f32::NEG_INFINITY; PIECE];
            for position in within_piece(visible, piece) {
                let tile = &keys[position / KEY_TILE * KEY_TILE * size..];
                let key = tile[position % KEY_TILE..].iter().step_by(KEY_TILE);
                weights[position] = scale * dot(query, key);
            }
            let partial = exponentiate(&mut weights);
            let seen = within_piece(visible, piece);
            let mut mixed = [0.0; KvHead::MAX_SIZE];
            for (dimension, mixed) in mixed[..size].iter_mut().enumerate() {
                let column = values[seen.start * size + dimension..].iter().step_by(size);
                *mixed = dot(&weights[seen.clone()], column);
            }
            softmax.merge(out, partial, &mixed);
        }
        softmax.normalize(out);
    }
}

/// One chain of fused multiply-adds, in order.
fn dot<'a>(floats: &[f32], halves: impl Iterator<Item = &'a u16>) -> f32 {
    let widened = halves.map(|&bits| f16::from_bits(bits).to_f32());
    floats.iter().zip(widened).fold(0.0, |sum, (a, b)| a.mul_add(b, sum))
}
