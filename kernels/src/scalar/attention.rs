//! Attention, one query and one piece at a time.

use half::f16;

use super::vector::exponentiate;
use crate::KvHead;
use crate::attention::{Cache, KEY_TILE, Keys, PIECE, Queries, pieces, within_piece};

pub fn attend(cache: Cache<'_>, queries: Queries<'_>, out: &mut [f32]) {
    let Cache { size, value_size, .. } = cache;
    for (index, out) in out.chunks_mut(value_size).enumerate() {
        let (query, visible) = (&queries.values[index * size..][..size], &queries.visible[index]);
        let mut softmax = queries.start(index);
        for piece in pieces(visible) {
            let (rows, seen) = (&cache.rows[cache.piece(piece)], within_piece(visible, piece));
            let mut weights = [f32::NEG_INFINITY; PIECE];
            for position in seen.clone() {
                let key = match cache.keys {
                    Keys::Tiles(tiles) => {
                        let tile = cache.piece(piece).start + position / KEY_TILE * KEY_TILE * size;
                        tiles[tile + position % KEY_TILE..].iter().step_by(KEY_TILE)
                    }
                    Keys::InRows { .. } => rows[position * size..].iter().step_by(1),
                };
                weights[position] = queries.scale * dot(query, key);
            }
            let partial = exponentiate(&mut weights);
            let mut mixed = [0.0; KvHead::MAX_SIZE];
            for (dimension, mixed) in (size - value_size..size).zip(&mut mixed) {
                let column = rows[seen.start * size + dimension..].iter().step_by(size);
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
