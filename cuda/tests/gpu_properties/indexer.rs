//! The indexer chooses exactly the best blocks, however the tokens are batched.

use fastrand::Rng;
use nibmul_cuda::{Heads, IndexShape, Indexer, Region, ScratchSizes};
use nibmul_kernels::{KvHead, Pairing};

use crate::passes::{batches, gather, rows};
use crate::rig::Rig;

const LEN: usize = 300;
const SHAPE: IndexShape =
    IndexShape { heads: 3, size: 16, blocks: LEN / KvHead::BLOCK, top_blocks: 37 };

/// What the token in `row` should choose, from queries and keys that multiply exactly.
fn expected(queries: &[f32], keys: &[f32], row: usize) -> Vec<u32> {
    let IndexShape { size, top_blocks, .. } = SHAPE;
    let (position, queries) = (row % LEN, gather(queries, LEN, &[row]));
    let score = |block: usize| -> f32 {
        let keys = &keys[(row - position + block * KvHead::BLOCK) * size..][..KvHead::BLOCK * size];
        let product =
            |query: &[f32]| keys.iter().zip(query.iter().cycle()).map(|(k, q)| k * q).sum::<f32>();
        queries.chunks(size).map(|query| product(query).max(0.0)).sum()
    };
    let mut blocks = Vec::from_iter(0..(position + 1) / KvHead::BLOCK);
    blocks.sort_by_key(|&block| -score(block) as i32);
    blocks.truncate(top_blocks);
    blocks.sort_unstable();
    blocks.resize(top_blocks + 1, position / KvHead::BLOCK);
    blocks.into_iter().map(|block| block as u32).collect()
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_best_blocks_win_and_ties_go_to_the_earlier() {
    let (rng, rig) = (&mut Rng::with_seed(1), &mut Rig::new());
    let IndexShape { heads, size, top_blocks, blocks } = SHAPE;
    // Small integers tie often.
    let [queries, keys] = [heads * size, size]
        .map(|width| Vec::from_iter((0..2 * LEN * width).map(|_| f32::from(rng.i8(-1..=1)))));
    let indexer = Indexer {
        shape: SHAPE,
        heads: Heads { norms: None, epsilon: 0.0, rotated: 0, pairing: Pairing::Halves },
        cache: rig.poison(2 * SHAPE.cache_bytes() / 4),
        sums: rig.put(&vec![0f32; 3 * size]),
        stride: 2 * size,
    };
    let scratch =
        rig.scratch(ScratchSizes { tokens: 160, ranked_blocks: blocks, ..Default::default() });
    for spans in batches(rng, LEN, 80) {
        let rows = rows(&spans, LEN);
        let inputs =
            [&queries, &keys].map(|all| (rig.put(&gather(all, LEN, &rows)), Region::default()));
        let out = rig.poison(rows.len() * (top_blocks + 1));
        rig.0.set_spans([&spans, &[]]).unwrap();
        rig.0.choose_blocks(&scratch, &indexer, inputs, None, out);
        for (&row, actual) in rows.iter().zip(rig.get::<u32>(out).chunks(top_blocks + 1)) {
            assert_eq!(actual, expected(&queries, &keys, row), "row {row}");
        }
    }
}
