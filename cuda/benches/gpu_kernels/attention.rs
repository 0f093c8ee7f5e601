//! Every kind of attention at the end of a full context, and the indexer of the sparse kinds.

use nibmul_cuda::Variant::{PlainAttention, ShortTiles};
use nibmul_cuda::{Attention, AttentionInputs, Heads, IndexShape, Indexer, KvShape};
use nibmul_cuda::{Result, ScratchSizes};
use nibmul_kernels::{CacheType, KvHead, Pairing};

use crate::bench::{Bench, Sizes, Work};

pub const HEADS: Heads =
    Heads { norms: None, epsilon: 1e-6, rotated: 64, pairing: Pairing::Halves };

pub fn time_all(bench: &mut Bench) -> Result<()> {
    let (Sizes { heads, batch, depth, .. }, values, out) = (bench.sizes, bench.values, bench.out);
    let usual = KvShape {
        query_heads: heads,
        kv_heads: 4,
        size: 256,
        latent: None,
        cache_type: CacheType::F16,
        positions: depth,
        entries: 0,
    };
    let (wide, latent) = (
        KvShape { size: 512, ..usual },
        KvShape { kv_heads: 1, size: 576, latent: Some(512), ..usual },
    );
    let q8 = |shape| KvShape { cache_type: CacheType::Q8_0, ..shape };
    let blocks = depth / KvHead::BLOCK;
    let index = IndexShape { heads: 4, size: 128, blocks, top_blocks: blocks / 4 };
    let sizes = ScratchSizes {
        tokens: batch,
        attention: &[wide],
        ranked_blocks: blocks,
        ..Default::default()
    };
    let scratch = bench.scratch(&sizes)?;
    let chosen = bench.gpu.allocate(|arena| arena.take_words(batch * (index.top_blocks + 1)))?;
    bench.gpu.zero(chosen)?;

    bench.with_each_launch(|bench| {
        for tokens in [1, batch] {
            bench.span(tokens)?;
            let caches = bench.parts(index.cache_bytes());
            let work = Work {
                bytes: index.cache_bytes(),
                multiply_adds: tokens * index.heads * index.size * blocks,
            };
            bench.time(
                &format!("indexer x{tokens}"),
                &[],
                (caches.len().min(16), work),
                |gpu, call| {
                    let layer = Indexer {
                        shape: index,
                        heads: HEADS,
                        cache: caches[call],
                        sums: out,
                        stride: 0,
                    };
                    gpu.choose_blocks(&scratch, &layer, [(values, values); 2], None, chosen);
                },
            )?;

            for (kind, shape, is_sparse) in [
                ("attention", usual, false),
                ("wide attention", wide, false),
                ("latent attention", latent, false),
                ("sparse attention", usual, true),
                ("sparse latent attention", latent, true),
                ("q8_0 attention", q8(usual), false),
                ("q8_0 wide attention", q8(wide), false),
                ("q8_0 sparse attention", q8(usual), true),
            ] {
                let seen =
                    if is_sparse { index.top_blocks * KvHead::BLOCK } else { depth - tokens / 2 };
                let multiply_adds =
                    tokens * heads * (shape.size + shape.latent.unwrap_or(shape.size)) * seen;
                let work = Work { bytes: shape.cache_bytes() / depth * seen, multiply_adds };
                let caches = bench.parts(shape.cache_bytes());
                let inputs = AttentionInputs {
                    queries: values,
                    keys: Some(values),
                    values: shape.latent.is_none().then_some(values),
                    blocks: is_sparse.then_some((chosen, index.top_blocks)),
                    rotations: values,
                    compressed: None,
                };
                let (variants, calls) = match tokens {
                    1 => (&[PlainAttention][..], caches.len()),
                    _ if is_sparse => (&[][..], 1),
                    _ => (&[ShortTiles][..], caches.len().min(4)),
                };
                bench.time(
                    &format!("{kind} x{tokens}"),
                    variants,
                    (calls, work),
                    |gpu, call| {
                        let layer = Attention {
                            shape,
                            cache: caches[call],
                            scale: 0.0625,
                            window: None,
                            heads: HEADS,
                            norms_values: false,
                            temperature: None,
                            sinks: None,
                            gated: false,
                        };
                        gpu.attend(&scratch, &layer, &inputs, out);
                    },
                )?;
            }
        }
        Ok(())
    })
}
