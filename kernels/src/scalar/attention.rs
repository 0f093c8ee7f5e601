//! Attention, one query and one piece at a time.

use half::f16;

use super::vector::exponentiate;
use crate::attention::{
    Cache, KEY_TILE, Keys, PIECE, Partial, Q8_BLOCK, Queries, pieces, within_piece,
};
use crate::{CacheType, KvHead};

pub use attend as attend_q8;

pub fn attend(cache: Cache<'_>, queries: Queries<'_>, softmaxes: &mut [Partial], out: &mut [f32]) {
    let Cache { size, value_size, kind, .. } = cache;
    let row_len = kind.row_len(size);
    // One number of a key or a value, where so many `positions` are stored side by side.
    let read = |words: &[u16], positions: usize, position: usize, dimension: usize| {
        let half = |row: usize| f16::from_bits(words[row * positions + position]).to_f32();
        match kind {
            CacheType::F16 => half(dimension),
            CacheType::Q8_0 => {
                let code: i8 = bytemuck::cast_slice(words)[dimension * positions + position];
                f32::from(code) * half(size / 2 + dimension / Q8_BLOCK)
            }
        }
    };
    for (index, out) in out.chunks_mut(value_size).enumerate() {
        let (query, visible) = (&queries.values[index * size..][..size], &queries.visible[index]);
        for piece in pieces(visible) {
            let (rows, seen) = (&cache.rows[cache.piece(piece)], within_piece(visible, piece));
            let mut weights = [f32::NEG_INFINITY; PIECE];
            for position in seen.clone() {
                let (words, positions) = match cache.keys {
                    Keys::Tiles(tiles) => (&tiles[cache.piece(piece)], KEY_TILE),
                    Keys::InRows { .. } => (rows, 1),
                };
                let words = &words[position / positions * positions * row_len..];
                let key = (0..size).map(|at| read(words, positions, position % positions, at));
                weights[position] = queries.scale * dot(query, key);
            }
            let partial = exponentiate(&mut weights);
            let mut mixed = [0.0; KvHead::MAX_SIZE];
            for (dimension, mixed) in (size - value_size..size).zip(&mut mixed) {
                let column = seen.clone().map(|at| read(&rows[at * row_len..], 1, 0, dimension));
                *mixed = dot(&weights[seen.clone()], column);
            }
            softmaxes[index].merge(out, partial, &mixed);
        }
    }
}

pub fn merge(softmax: &mut Partial, total: &mut [f32], piece: Partial, mixed: &[f32]) {
    softmax.merge(total, piece, mixed);
}

/// One chain of fused multiply-adds, in order.
fn dot(a: &[f32], b: impl Iterator<Item = f32>) -> f32 {
    a.iter().zip(b).fold(0.0, |sum, (a, b)| a.mul_add(b, sum))
}
