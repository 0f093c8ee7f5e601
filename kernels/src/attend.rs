//! The safe entry points for the KV cache and for attention.

use std::ops::Range;

use crate::attention::{Cache, Partial, Q8_BLOCK, Queries, pieces};
use crate::encoding::{Q8, Q8x32};
use crate::set::dispatch;
use crate::{CacheType, Encoding, Kernels, KvHead, LatentHead};

/// Every kernel panics if its arguments disagree in length.
impl Kernels {
    /// Appends to the KV cache: stores one position's key and value in the buffer of a [`KvHead`].
    pub fn remember(self, buffer: &mut [u16], position: usize, key: &[f32], value: &[f32]) {
        self.append_kv(CacheType::F16, buffer, position, [key, value]);
    }

    /// The same for a cache of any type.
    pub fn append_kv(
        self,
        kind: CacheType,
        buffer: &mut [u16],
        position: usize,
        key_and_value: [&[f32]; 2],
    ) {
        let (size, mut rows) = (key_and_value[0].len(), [[0; KvHead::MAX_SIZE]; 2]);
        assert_eq!(key_and_value[1].len(), size);
        for (values, row) in key_and_value.into_iter().zip(&mut rows) {
            let row = &mut row[..kind.row_len(size)];
            match kind {
                CacheType::F16 => dispatch!(self, vector::to_halves(values, row)),
                CacheType::Q8_0 => self.quantize_row(values, row),
            }
        }
        KvHead::write(buffer, (kind, size), position, [&rows[0], &rows[1]]);
    }

    /// Writes all the codes of some `values`, and then the scale of each block.
    fn quantize_row(self, values: &[f32], row: &mut [u16]) {
        const MOST_BLOCKS: usize = KvHead::MAX_SIZE / Q8_BLOCK;
        let (mut padded, count) = ([0.0; KvHead::MAX_SIZE], values.len().div_ceil(Q8_BLOCK));
        padded[..values.len()].copy_from_slice(values);
        let mut blocks: [Q8x32; MOST_BLOCKS] = bytemuck::Zeroable::zeroed();
        let words = bytemuck::cast_slice_mut(&mut blocks[..count]);
        self.encode(Encoding::Q8x32, &padded[..count * Q8_BLOCK], words);

        let (codes, halves) = row.split_at_mut(values.len() / 2);
        for (codes, block) in bytemuck::cast_slice_mut(codes).chunks_mut(Q8_BLOCK).zip(&blocks) {
            codes.copy_from_slice(&block.codes()[..codes.len()]);
        }
        let (scales, mut rounded) = (blocks.map(|block| block.scale()), [0; MOST_BLOCKS]);
        let (scales, all_halves) = (&scales[..], &mut rounded[..]);
        dispatch!(self, vector::to_halves(scales, all_halves));
        halves.copy_from_slice(&rounded[..count]);
    }

    /// The same for the buffer of a [`LatentHead`].
    pub fn append_latent(self, buffer: &mut [u16], position: usize, key: &[f32]) {
        let slot = position % (buffer.len() / key.len());
        let row = &mut buffer[slot * key.len()..][..key.len()];
        dispatch!(self, vector::to_halves(key, row));
    }

    /// Attention of several queries, laid end to end, over the positions that each can see.
    ///
    /// A query's result does not depend on the others, but they share each load of a key.
    pub fn attend(
        self,
        head: KvHead<'_>,
        queries: &[f32],
        visible: &[Range<usize>],
        scale: f32,
        out: &mut [f32],
    ) {
        self.attend_to(head.cache(), Queries { values: queries, visible, scale }, &[], out);
    }

    /// The same with an attention sink for each query: one more score, whose value is zero.
    pub fn attend_with_sinks(
        self,
        head: KvHead<'_>,
        queries: &[f32],
        visible: &[Range<usize>],
        scale: f32,
        sinks: &[f32],
        out: &mut [f32],
    ) {
        assert_eq!(sinks.len(), visible.len());
        self.attend_to(head.cache(), Queries { values: queries, visible, scale }, sinks, out);
    }

    /// [`Kernels::attend`] for a compressed cache. Each result has the size of a value.
    ///
    /// There may be no `sinks`, or one for each query.
    /// `scratch` must be as long as the head's buffer for one position.
    pub fn attend_latent(
        self,
        head: LatentHead<'_>,
        queries: &[f32],
        visible: &[Range<usize>],
        (scale, sinks): (f32, &[f32]),
        scratch: &mut [u16],
        out: &mut [f32],
    ) {
        assert!(sinks.is_empty() || sinks.len() == visible.len());
        self.attend_to(
            head.cache(scratch),
            Queries { values: queries, visible, scale },
            sinks,
            out,
        );
    }

    /// A part of [`Kernels::attend`], so that threads can share out the positions. Each query sees
    /// at most one [`KvHead::PIECE`]. Its result is two floats longer than a value, and is for
    /// [`Kernels::merge_pieces`].
    pub fn attend_piece(
        self,
        head: KvHead<'_>,
        queries: &[f32],
        visible: &[Range<usize>],
        scale: f32,
        out: &mut [f32],
    ) {
        self.attend_to_piece(head.cache(), Queries { values: queries, visible, scale }, out);
    }

    /// The same for [`Kernels::attend_latent`].
    pub fn attend_latent_piece(
        self,
        (head, scratch): (LatentHead<'_>, &mut [u16]),
        queries: &[f32],
        visible: &[Range<usize>],
        scale: f32,
        out: &mut [f32],
    ) {
        self.attend_to_piece(head.cache(scratch), Queries { values: queries, visible, scale }, out);
    }

    /// Gives one query the bits of [`Kernels::attend`], from the results of the pieces that it sees, in order.
    pub fn merge_pieces<'a>(
        self,
        sink: Option<f32>,
        pieces: impl Iterator<Item = &'a [f32]>,
        out: &mut [f32],
    ) {
        let mut softmax = Partial::start(sink);
        out.fill(0.0);
        for piece in pieces {
            let (mixed, &[max, sum]) = piece.split_last_chunk().expect("it ends with its softmax");
            assert_eq!(mixed.len(), out.len());
            self.merge(&mut softmax, out, Partial { max, sum }, mixed);
        }
        softmax.normalize(out);
    }

    fn merge(self, softmax: &mut Partial, total: &mut [f32], piece: Partial, mixed: &[f32]) {
        dispatch!(self, attention::merge(softmax, total, piece, mixed));
    }

    fn attend_to(self, cache: Cache<'_>, queries: Queries<'_>, sinks: &[f32], out: &mut [f32]) {
        assert!(!queries.visible.iter().any(Range::is_empty));
        let mut softmaxes: [_; KvHead::MAX_QUERIES] =
            std::array::from_fn(|at| Partial::start(sinks.get(at).copied()));
        let value_size = cache.value_size;
        self.mix_values(cache, queries, &mut softmaxes, out);
        softmaxes.iter().zip(out.chunks_mut(value_size)).for_each(|(it, out)| it.normalize(out));
    }

    fn attend_to_piece(self, cache: Cache<'_>, queries: Queries<'_>, out: &mut [f32]) {
        let (count, size) = (queries.visible.len(), cache.value_size);
        assert!(out.len() == count * (size + 2));
        assert!(queries.visible.iter().all(|visible| pieces(visible).len() <= 1));
        let mut softmaxes = [Partial::EMPTY; KvHead::MAX_QUERIES];
        self.mix_values(cache, queries, &mut softmaxes, &mut out[..count * size]);
        for (query, Partial { max, sum }) in softmaxes[..count].iter().enumerate().rev() {
            out.copy_within(query * size..(query + 1) * size, query * (size + 2));
            out[query * (size + 2) + size..][..2].copy_from_slice(&[*max, *sum]);
        }
    }

    /// Advances each query's softmax over what it sees, and writes its weighted sum of the values.
    fn mix_values(
        self,
        cache: Cache<'_>,
        queries: Queries<'_>,
        softmaxes: &mut [Partial],
        out: &mut [f32],
    ) {
        let count = queries.visible.len();
        assert!(count <= KvHead::MAX_QUERIES);
        assert!(
            queries.values.len() == count * cache.size && out.len() == count * cache.value_size
        );
        out.fill(0.0);
        match cache.kind {
            CacheType::F16 => dispatch!(self, attention::attend(cache, queries, softmaxes, out)),
            CacheType::Q8_0 => {
                dispatch!(self, attention::attend_q8(cache, queries, softmaxes, out))
            }
        }
    }
}
