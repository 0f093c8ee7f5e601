//! Attention, and the indexer and the compressor that serve it.

use nibmul_kernels::{CacheType, KvHead, Pairing, Rope};

use super::Sight;
use super::rig::{CPU, EPSILON, FLOATS, ROUNDED, Rig, dot};
use crate::attention::Q8_BLOCK;
use crate::{Attention, AttentionInputs, Compressed, Compressor, Heads, IndexShape, Indexer};
use crate::{KvShape, Region, Result};

/// The cache holds zeros up to here, so that a few tokens reach from one piece of positions into the next.
const START: usize = 120;
/// One block takes the first token, and two share the last. Those between fill a tall tile.
const BATCHES: [usize; 3] = [1, 16, 1];
/// Sparse attention has a tile for each token, and no tall ones.
const SPARSE_BATCHES: [usize; 2] = [9, 1];
const QUERY_HEADS: usize = 4;
const ROTATED: usize = 16;
/// Sparse attention leaves out each token's first block.
const TOP_BLOCKS: usize = 31;
/// Compressed attention sees so many positions, and an entry for every `RATIO`.
const WINDOW: usize = 5;
const RATIO: usize = 4;
pub const SHAPE: KvShape = KvShape {
    query_heads: QUERY_HEADS,
    kv_heads: 1,
    size: 0,
    latent: None,
    cache_type: CacheType::F16,
    positions: 256,
    entries: 256 / RATIO,
};
pub const INDEXED_TOKENS: usize = 16;

/// A sparse token's whole blocks, and then its own.
fn blocks_of(position: usize) -> Vec<u32> {
    let whole = (position + 1) / KvHead::BLOCK;
    let mut blocks = Vec::from_iter(whole.saturating_sub(TOP_BLOCKS)..whole);
    blocks.resize(TOP_BLOCKS + 1, position / KvHead::BLOCK);
    blocks.into_iter().map(|block| block as u32).collect()
}

/// The positions whose keys a token sees, and those whose entries it sees.
fn seen_by(position: usize, sight: Sight) -> [Vec<usize>; 2] {
    let end = position + 1;
    let first = match sight {
        Sight::All => 0,
        Sight::Sparse => blocks_of(position)[0] as usize * KvHead::BLOCK,
        Sight::Compressed => end - WINDOW,
    };
    let entries = (RATIO - 1..end).step_by(RATIO).filter(|_| sight == Sight::Compressed);
    [(first..end).collect(), entries.collect()]
}

/// Rounds a key or a value as an 8-bit cache does, but leaves the scales as floats.
fn round_to_codes(head: &mut [f32]) {
    for block in head.chunks_mut(Q8_BLOCK) {
        let scale = block.iter().fold(0.0, |most: f32, x| most.max(x.abs())) / 127.0;
        block.iter_mut().for_each(|x| *x = (*x / scale).round() * scale);
    }
}

impl Rig<'_> {
    pub fn attention(&mut self, shape: KvShape, sight: Sight) -> Result<()> {
        let KvShape { size, latent, cache_type, .. } = shape;
        let batches = if sight == Sight::All { &BATCHES[..] } else { &SPARSE_BATCHES };
        let (tokens, value_size) = (batches.iter().sum::<usize>(), latent.unwrap_or(size));
        let (mut queries, queries_on_gpu) = self.input(tokens * QUERY_HEADS * size)?;
        let (mut keys, keys_on_gpu) = self.input(tokens * size)?;
        // In compressed attention, these are the entries.
        let (mut values, values_on_gpu) = self.input(tokens * size)?;
        let ((tables, rotations), (norm, norm_on_gpu)) =
            (self.input(tokens * 2 * ROTATED)?, self.input(size)?);
        let scale = 4.0 / (size as f32).sqrt();

        for (heads, count) in [(&mut queries, QUERY_HEADS), (&mut keys, 1)] {
            for (index, head) in heads.chunks_mut(size).enumerate() {
                let table = &tables[index / count * 2 * ROTATED..][..2 * ROTATED];
                CPU.rms_norm(head, &norm, EPSILON);
                CPU.rotate(Rope::new(Pairing::Halves, table), head);
            }
        }
        if cache_type == CacheType::Q8_0 {
            keys.chunks_mut(size).chain(values.chunks_mut(size)).for_each(round_to_codes);
        }
        let mut expected = vec![0.0; tokens * QUERY_HEADS * value_size];
        for (index, out) in expected.chunks_mut(value_size).enumerate() {
            let [positions, entries] = seen_by(START + index / QUERY_HEADS, sight);
            let value_of_key = if latent.is_some() { &keys } else { &values };
            let positions = positions.into_iter().map(|at| (at, &keys, value_of_key));
            let mut sum = 0.0;
            for (at, keys, values) in
                positions.chain(entries.iter().map(|&at| (at, &values, &values)))
            {
                let Some(first) = at.checked_sub(START).map(|token| token * size) else {
                    // A key of zeros has a weight of 1.
                    sum += 1.0;
                    continue;
                };
                let weight = (scale * dot(&queries[index * size..][..size], &keys[first..])).exp();
                CPU.add_scaled(out, weight, &values[first + size - value_size..][..value_size]);
                sum += weight;
            }
            out.iter_mut().for_each(|value| *value /= sum);
        }

        let norms = Some([norm_on_gpu; 2]);
        let layer = Attention {
            shape,
            cache: self.zeros(shape.cache_bytes() / 4)?,
            scale,
            window: (sight == Sight::Compressed).then_some(WINDOW),
            heads: Heads { norms, epsilon: EPSILON, rotated: ROTATED, pairing: Pairing::Halves },
            norms_values: false,
            temperature: None,
            sinks: None,
            gated: false,
        };
        let blocks = self.put(&Vec::from_iter((START..START + tokens).flat_map(blocks_of)))?;
        let (entry_cache, out) =
            (self.zeros(shape.entries * size / 2)?, self.output(expected.len())?);
        let mut first = 0;
        for &count in batches {
            let rows = |all: Region| all.rows(first..first + count, all.bytes / 4 / tokens);
            let compressed =
                Compressed { entries: rows(values_on_gpu), ratio: RATIO, cache: entry_cache };
            let inputs = AttentionInputs {
                queries: rows(queries_on_gpu),
                keys: Some(rows(keys_on_gpu)),
                values: latent.is_none().then(|| rows(values_on_gpu)),
                blocks: (sight == Sight::Sparse).then(|| (rows(blocks), TOP_BLOCKS)),
                rotations: rows(rotations),
                compressed: (sight == Sight::Compressed).then_some(compressed),
            };
            self.span(START + first, count)?;
            self.gpu.attend(&self.scratch, &layer, &inputs, rows(out));
            first += count;
        }
        self.expect(out, &expected, ROUNDED)
    }

    pub fn indexer(&mut self) -> Result<()> {
        const TOKENS: usize = INDEXED_TOKENS;
        let shape =
            IndexShape { heads: 2, size: 16, blocks: TOKENS / KvHead::BLOCK, top_blocks: 2 };
        let IndexShape { heads, size, top_blocks, .. } = shape;
        // Small integers multiply exactly, so no rounding can change a choice.
        let [queries, keys] = [heads * size, size].map(|width| {
            Vec::from_iter(self.noise(TOKENS * width).into_iter().map(|x| (3.0 * x).round()))
        });
        let mut expected = Vec::new();
        for (position, queries) in queries.chunks(heads * size).enumerate() {
            let score = |block: usize| -> f32 {
                let keys = || keys.chunks(size).skip(block * KvHead::BLOCK).take(KvHead::BLOCK);
                let product = |query| keys().map(|key| dot(query, key)).sum::<f32>().max(0.0);
                queries.chunks(size).map(product).sum()
            };
            let mut blocks = Vec::from_iter(0..(position + 1) / KvHead::BLOCK);
            blocks.sort_by_key(|&block| -score(block) as i32);
            blocks.truncate(top_blocks);
            blocks.sort_unstable();
            blocks.resize(top_blocks + 1, position / KvHead::BLOCK);
            expected.extend(blocks.into_iter().map(|block| block as u32));
        }

        let layer = Indexer {
            shape,
            heads: Heads { norms: None, epsilon: 0.0, rotated: 0, pairing: Pairing::Halves },
            cache: self.output(shape.cache_bytes() / 4)?,
            sums: self.zeros(size)?,
            stride: size,
        };
        let inputs = [self.put(&queries)?, self.put(&keys)?].map(|it| (it, Region::default()));
        let out = self.output(expected.len())?;
        self.span(0, TOKENS)?;
        self.gpu.choose_blocks(&self.scratch, &layer, inputs, None, out);
        self.expect_integers(out, &expected)
    }

    pub fn compressor(&mut self) -> Result<()> {
        let (size, tokens) = (8, 2 * RATIO);
        let (values, values_on_gpu) = self.input(tokens * 2 * size)?;
        let (gates, gates_on_gpu) = self.input(values.len())?;
        let (biases, biases_on_gpu) = self.input(RATIO * 2 * size)?;
        let mut expected = vec![0.0; tokens * size];
        for (last, channel) in
            [RATIO - 1, tokens - 1].into_iter().flat_map(|it| (0..size).map(move |at| (it, at)))
        {
            // A pool has its own tokens' second series, and the first of those before them.
            let places =
                (0..=last).map(|it| (2 * it + usize::from(it + RATIO > last)) * size + channel);
            let weight = |at: usize| (gates[at] + biases[at % biases.len()]).exp();
            let total: f32 = places.clone().map(|at| weight(at) * values[at]).sum();
            expected[last * size + channel] = total / places.map(weight).sum::<f32>();
        }

        let (stride, out) = (9 * size, self.output(expected.len())?);
        let states = self.zeros(stride)?;
        let layer =
            Compressor { size, ratio: RATIO, series: 2, biases: biases_on_gpu, states, stride };
        self.span(0, tokens)?;
        self.gpu.compress(&layer, [values_on_gpu, gates_on_gpu], out);
        self.expect(out, &expected, FLOATS)
    }
}
