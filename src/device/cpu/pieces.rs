//! Decode attention with more threads than KV heads. The threads then share out the positions too,
//! so that each key is still read once. Pieces are merged in order, which keeps the bits.

use std::ops::Range;

use nibmul_kernels::{Grid, KvHead, LatentHead};

use super::attention::{AttentionScratch, Layer, Tile};
use crate::device::{ContextParams, Pool, Span};
use crate::program::Attention;

const PIECE: usize = KvHead::PIECE;
/// A token and its drafts.
const MOST_TOKENS: usize = 4;

/// The floats of one query's result for one piece.
fn partial_len(attention: &Attention) -> usize {
    attention.value_size() + 2
}

/// The query heads that read a key together.
fn sharing(attention: &Attention, tokens: usize) -> usize {
    let group = attention.heads / attention.kv_heads;
    (1..=KvHead::MAX_QUERIES / tokens).rev().find(|&heads| group.is_multiple_of(heads)).unwrap_or(1)
}

/// The floats that a layer needs for its pieces' results.
pub fn room(attention: &Attention, params: &ContextParams, threads: usize) -> usize {
    if !params.splits_positions || attention.heads / sharing(attention, 1) >= threads {
        return 0;
    }
    let pieces = attention.cached_positions(params.context, params.batch).div_ceil(PIECE) + 1;
    params.draft_rows.clamp(1, MOST_TOKENS) * pieces * attention.heads * partial_len(attention)
}

fn pieces_of(visible: Range<usize>) -> Range<usize> {
    visible.start / PIECE..visible.end.div_ceil(PIECE)
}

impl Layer<'_> {
    /// Attends for a batch of one `span`, or returns false if its heads give every thread work.
    pub fn attend_by_pieces(
        &self,
        pool: &mut Pool,
        span: Span,
        scratch: &mut AttentionScratch,
        out: &mut [f32],
    ) -> bool {
        let (attention, end) = (self.attention, span.position + span.tokens);
        if span.tokens > MOST_TOKENS || self.sight.is_sparse(end) {
            return false;
        }
        let seen_by = |token: usize| pieces_of(self.sight.visible(span.position + token + 1));
        let pieces = seen_by(0).start..seen_by(span.tokens - 1).end;
        let (heads, sharing, len) =
            (attention.heads, sharing(attention, span.tokens), partial_len(attention));
        let needed = pieces.len() * span.tokens * heads * len;
        // With few pieces, sharing out the query heads keeps as many threads busy with one barrier less.
        if heads / sharing >= pool.threads() || pieces.len() <= 2 || needed > scratch.partials.len()
        {
            return false;
        }

        // The results lie by piece, then token, then head.
        let partials = &mut scratch.partials[..needed];
        let run = pieces.len().div_ceil((2 * pool.threads()).div_ceil(heads / sharing));
        let runs = Grid::new(partials, heads * len).runs(run * span.tokens);
        let tasks = runs.zip((pieces.start..).step_by(run)).flat_map(|(out, piece)| {
            out.strips(sharing * len)
                .zip((0..).step_by(sharing))
                .map(move |(out, head)| (piece, head, out))
        });
        pool.for_each_with(&mut scratch.tiles, tasks, |tile, (piece, head, out)| {
            self.run_pieces(tile, span, [piece, head], out)
        });

        pool.for_each(out.chunks_mut(attention.value_size()).enumerate(), |(query, result)| {
            let (token, head) = (query / heads, query % heads);
            let partial = |piece| {
                &partials[((piece - pieces.start) * span.tokens * heads + query) * len..][..len]
            };
            self.kernels.merge_pieces(
                self.sinks.map(|sinks| sinks[head]),
                seen_by(token).map(partial),
                result,
            );
            self.gate(token, head, result);
        });
        true
    }

    /// Fills `out` for some pieces and some heads, from the first of each.
    fn run_pieces(
        &self,
        tile: &mut Tile,
        span: Span,
        [first_piece, first_head]: [usize; 2],
        out: Grid<'_>,
    ) {
        let Self { kernels, attention, .. } = *self;
        let (size, len, width) = (attention.head_size, partial_len(attention), out.width());
        let (sharing, count) = (width / len, width / len * span.tokens);
        let (queries, results) = tile.floats[..count * (size + len)].split_at_mut(count * size);
        let mut visible = [const { 0..0 }; KvHead::MAX_QUERIES];
        for (index, query) in queries.chunks_mut(size).enumerate() {
            let (token, head) = (index / sharing, first_head + index % sharing);
            visible[index] = self.prepare(token, span.position + token, head, query);
        }

        let (cache, scale) = (self.cache(span.sequence, first_head), attention.scale);
        for (mut out, first) in out.runs(span.tokens).zip((first_piece * PIECE..).step_by(PIECE)) {
            let within =
                visible.each_ref().map(|seen| seen.start.max(first)..seen.end.min(first + PIECE));
            if let Some(value_size) = attention.latent {
                let head = (LatentHead::new(cache, size, value_size), &mut tile.transposed[..]);
                kernels.attend_latent_piece(head, queries, &within[..count], scale, results);
            } else {
                let head = KvHead::of_type(self.sight.kind, cache, size);
                kernels.attend_piece(head, queries, &within[..count], scale, results);
            }
            results
                .chunks(width)
                .enumerate()
                .for_each(|(token, row)| out.token(token).copy_from_slice(row));
        }
    }
}
