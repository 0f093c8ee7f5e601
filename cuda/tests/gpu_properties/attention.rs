//! Attention, with its norms, RoPE and gate, is within 0.002 of the CPU's, since queries and
//! softmax weights are rounded to halves. Neither the batches nor the tiles change a bit.

use fastrand::Rng;
use nibmul_cuda::{Attention, AttentionInputs, Heads, KvShape, ScratchSizes, Variant};
use nibmul_kernels::{Activation, CacheType, KvHead, LatentHead, Pairing, Rope};

use crate::passes::{batches, gather, rows, scatter};
use crate::problems::{uniform, updated};
use crate::rig::{Rig, SCALAR, assert_same_bits, assert_within};

const LONGEST_SPAN: usize = 40;
const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy)]
struct Case {
    /// Query heads, key heads, and their size.
    heads: [usize; 3],
    len: usize,
    window: Option<usize>,
    rotated: usize,
    pairing: Pairing,
    normed_and_gated: bool,
    latent: Option<usize>,
    cache_type: CacheType,
    has_sinks: bool,
    /// For sparse attention, how many whole blocks each token sees.
    top_blocks: Option<usize>,
}

struct Problem {
    case: Case,
    projected: [Vec<f32>; 3],
    rotations: Vec<f32>,
    norms: [Vec<f32>; 2],
    sinks: Vec<f32>,
    /// Each token's blocks, which are integers.
    blocks: Vec<f32>,
    /// The GPU's cache starts full of this.
    stale_byte: u8,
}

impl Problem {
    fn new(rng: &mut Rng, case: Case) -> Self {
        let ([queries, keys, size], pairs) = (case.heads, case.rotated / 2);
        let heads = [if case.normed_and_gated { 2 * queries } else { queries }, keys, keys];
        let frequencies: Vec<_> =
            (0..pairs).map(|pair| Rope::frequency(5000.0, pair, pairs)).collect();
        let table = |row| {
            updated(&vec![0.0; 4 * pairs], |table| {
                Rope::fill(case.pairing, &frequencies, row % case.len, table)
            })
        };
        let blocks_of = |row: usize| {
            let (position, top) = (row % case.len, case.top_blocks.unwrap_or(0));
            let mut blocks = rng.choose_multiple(0..(position + 1) / KvHead::BLOCK, top);
            blocks.sort_unstable();
            blocks.resize(top + 1, position / KvHead::BLOCK);
            blocks.into_iter().map(|block| f32::from_bits(block as u32))
        };
        Self {
            case,
            stale_byte: 0,
            blocks: (0..2 * case.len).flat_map(blocks_of).collect(),
            sinks: uniform(rng, queries, 4.0),
            projected: heads.map(|heads| uniform(rng, 2 * case.len * heads * size, 2.0)),
            rotations: (0..2 * case.len).flat_map(table).collect(),
            norms: [(); 2].map(|()| uniform(rng, size, 2.0)),
        }
    }

    fn scale(&self) -> f32 {
        1.0 / (self.case.heads[2] as f32).sqrt()
    }

    fn on_cpu(&self) -> Vec<f32> {
        let Case { heads: [queries, keys, size], len, window, rotated, pairing, .. } = self.case;
        let Case { normed_and_gated, latent, cache_type, has_sinks, top_blocks, .. } = self.case;
        let part = |kind: usize, index: usize| &self.projected[kind][index * size..][..size];
        let prepared = |kind: usize, row: usize, index: usize| {
            updated(part(kind, index), |head| {
                if normed_and_gated {
                    SCALAR.rms_norm(head, &self.norms[kind], EPSILON);
                }
                SCALAR.rotate(
                    Rope::new(pairing, &self.rotations[row * 2 * rotated..][..2 * rotated]),
                    head,
                );
            })
        };
        let mut caches = vec![vec![0; cache_type.buffer_len(size, len)]; keys];
        let mut gathered = caches.clone();
        let (value_size, mut scratch) = (latent.unwrap_or(size), caches[0].clone());
        let mut out = vec![0.0; 2 * len * queries * value_size];
        for (row, out) in out.chunks_mut(queries * value_size).enumerate() {
            let end = row % len + 1;
            for (index, cache) in (row * keys..).zip(&mut caches) {
                let key = &prepared(1, row, index);
                match latent {
                    Some(_) => SCALAR.append_latent(cache, end - 1, key),
                    None => SCALAR.append_kv(cache_type, cache, end - 1, [key, part(2, index)]),
                }
            }
            let (mut seen, mut visible) = (&caches, end.saturating_sub(window.unwrap_or(end))..end);
            if let Some(top) = top_blocks {
                let blocks = gather(&self.blocks, len, &[row]);
                for (cache, gathered) in caches.iter().zip(&mut gathered) {
                    KvHead::of_type(cache_type, cache, size)
                        .gather(bytemuck::cast_slice(&blocks), gathered);
                }
                (seen, visible) =
                    (&gathered, 0..end.min(top * KvHead::BLOCK + end % KvHead::BLOCK));
            }
            for (head, out) in out.chunks_mut(value_size).enumerate() {
                let index = (row * queries + head) * if normed_and_gated { 2 } else { 1 };
                let cache = &seen[head / (queries / keys)];
                let (query, visible) = (&prepared(0, row, index), std::slice::from_ref(&visible));
                let sink = if has_sinks { self.sinks[head] } else { f32::NEG_INFINITY };
                if latent.is_some() {
                    let head = LatentHead::new(cache, size, value_size);
                    SCALAR.attend_latent(
                        head,
                        query,
                        visible,
                        (self.scale(), &[sink]),
                        &mut scratch,
                        out,
                    );
                } else {
                    let head = KvHead::of_type(cache_type, cache, size);
                    SCALAR.attend_with_sinks(head, query, visible, self.scale(), &[sink], out);
                }
                if normed_and_gated {
                    SCALAR.gate(Activation::Sigmoid, part(0, index + 1), out);
                }
            }
        }
        out
    }

    fn on_gpu(&self, rig: &mut Rig, rng: &mut Rng) -> Vec<f32> {
        let Case { heads: [query_heads, kv_heads, size], len, window, rotated, pairing, .. } =
            self.case;
        let positions = window.map_or(len, |window| window + LONGEST_SPAN);
        let (latent, width) = (self.case.latent, query_heads * self.case.latent.unwrap_or(size));
        let cache_type = self.case.cache_type;
        let shape =
            KvShape { query_heads, kv_heads, size, latent, cache_type, positions, entries: 0 };
        let attention = Attention {
            shape,
            cache: rig.put(&vec![self.stale_byte; 2 * shape.cache_bytes()]),
            scale: self.scale(),
            window,
            heads: Heads {
                norms: self
                    .case
                    .normed_and_gated
                    .then(|| self.norms.each_ref().map(|norm| rig.put(norm))),
                epsilon: EPSILON,
                rotated,
                pairing,
            },
            norms_values: false,
            temperature: None,
            sinks: self.case.has_sinks.then(|| rig.put(&self.sinks)),
            gated: self.case.normed_and_gated,
        };
        let scratch = rig.scratch(ScratchSizes {
            tokens: 2 * LONGEST_SPAN,
            attention: &[shape],
            ..Default::default()
        });
        let mut all = vec![f32::NAN; 2 * len * width];
        for spans in batches(rng, len, LONGEST_SPAN) {
            let rows = rows(&spans, len);
            let mut put = |values: &Vec<f32>| rig.put(&gather(values, len, &rows));
            let [queries, keys, values] = self.projected.each_ref().map(&mut put);
            let inputs = AttentionInputs {
                queries,
                keys: Some(keys),
                values: latent.is_none().then_some(values),
                blocks: self.case.top_blocks.map(|top| (put(&self.blocks), top)),
                rotations: put(&self.rotations),
                compressed: None,
            };
            let out = rig.poison(rows.len() * width);
            rig.0.set_spans([&spans, &[]]).unwrap();
            rig.0.attend(&scratch, &attention, &inputs, out);
            scatter(&mut all, &rows, &rig.get(out));
        }
        all
    }
}

fn check(case: Case) {
    let (rng, rig) = (&mut Rng::with_seed(case.len as u64), &mut Rig::new());
    let problem = Problem::new(rng, case);
    let (first, expected) = (problem.on_gpu(rig, rng), problem.on_cpu());
    assert_within(&first, &expected, 0.002);
    rig.select(Variant::ShortTiles);
    assert_same_bits(&problem.on_gpu(rig, rng), &first);
}

fn check_plain(case: Case) {
    let (rng, rig) = (&mut Rng::with_seed(case.len as u64), &mut Rig::new());
    rig.select(Variant::PlainAttention);
    let problem = Problem::new(rng, case);
    assert_within(&problem.on_gpu(rig, rng), &problem.on_cpu(), 0.002);
}

const USUAL: Case = Case {
    heads: [4, 2, 64],
    len: 50,
    window: None,
    rotated: 64,
    pairing: Pairing::Adjacent,
    normed_and_gated: false,
    latent: None,
    cache_type: CacheType::F16,
    has_sinks: false,
    top_blocks: None,
};
const Q8: Case = Case { cache_type: CacheType::Q8_0, ..USUAL };

#[test]
#[ignore = "needs a CUDA driver"]
fn many_pieces_are_merged_in_order() {
    check(Case { heads: [2, 1, 32], len: 1200, rotated: 32, ..USUAL });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn large_heads_have_norms_gates_and_partial_rope() {
    check(Case {
        heads: [6, 2, 256],
        len: 140,
        pairing: Pairing::Halves,
        normed_and_gated: true,
        ..USUAL
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_window_wraps_its_ring() {
    check(Case { heads: [3, 1, 128], len: 400, window: Some(150), rotated: 0, ..USUAL });
    check(Case { len: 300, window: Some(5), has_sinks: true, ..USUAL });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn odd_sizes_and_groups_fit() {
    check(Case { heads: [20, 1, 48], len: 135, rotated: 24, ..USUAL });
    check(Case { heads: [3, 3, 16], rotated: 16, pairing: Pairing::Halves, ..USUAL });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_widest_heads_take_two_slices() {
    check(Case { heads: [2, 1, 512], len: 140, normed_and_gated: true, has_sinks: true, ..USUAL });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_latent_cache_has_its_values_in_its_keys() {
    check(Case { heads: [3, 1, 576], len: 140, latent: Some(512), ..USUAL });
    check(Case { heads: [20, 1, 80], rotated: 32, latent: Some(48), has_sinks: true, ..USUAL });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn sparse_attention_sees_only_its_blocks() {
    check(Case { heads: [3, 1, 64], len: 170, top_blocks: Some(35), ..USUAL });
    check(Case { heads: [40, 2, 32], len: 30, rotated: 32, top_blocks: Some(2), ..USUAL });
}

/// Each has so many queries that the emulator's GPU takes tall tiles. The self-test takes them on any GPU that has room.
#[test]
#[ignore = "needs a CUDA driver"]
fn tall_tiles_have_the_bits_of_short_ones() {
    let heads = [28, 4, 32];
    check(Case { heads, len: 150, rotated: 32, normed_and_gated: true, has_sinks: true, ..USUAL });
    check(Case { heads, len: 200, rotated: 0, window: Some(20), ..USUAL });
    check(Case { heads: [9, 1, 320], len: 140, latent: Some(288), ..USUAL });
}

/// The bound is less than a code's rounding, so the codes must be the CPU's.
#[test]
#[ignore = "needs a CUDA driver"]
fn an_8_bit_cache_serves_every_kind_of_head() {
    check(Case { heads: [2, 1, 48], len: 290, window: Some(150), rotated: 24, ..Q8 });
    check(Case { heads: [2, 1, 256], len: 40, normed_and_gated: true, has_sinks: true, ..Q8 });
    check(Case { heads: [2, 1, 512], len: 40, pairing: Pairing::Halves, ..Q8 });
    check(Case { heads: [3, 1, 64], len: 150, top_blocks: Some(33), ..Q8 });
    // This one takes tall tiles.
    check(Case { heads: [28, 4, 32], len: 135, rotated: 32, ..Q8 });
    check_plain(Case { heads: [4, 2, 48], len: 30, rotated: 32, top_blocks: Some(2), ..Q8 });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn huge_values_saturate_and_stale_nans_stay_unseen() {
    let (rng, rig) = (&mut Rng::with_seed(1), &mut Rig::new());
    for case in [USUAL, Q8] {
        let mut problem = Problem::new(rng, Case { len: 13, ..case });
        problem.projected[2][0] = 1e6;
        let clean = problem.on_gpu(rig, rng);
        assert!(clean[0] > 65_000.0 && clean.iter().all(|value| value.is_finite()));
        problem.stale_byte = 0xff;
        assert_same_bits(&problem.on_gpu(rig, rng), &clean);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_plain_kernel_takes_every_kind() {
    check_plain(Case {
        len: 140,
        window: Some(5),
        has_sinks: true,
        normed_and_gated: true,
        ..USUAL
    });
    check_plain(Case { heads: [3, 1, 80], len: 30, rotated: 32, latent: Some(48), ..USUAL });
    check_plain(Case { heads: [4, 2, 48], len: 30, rotated: 32, top_blocks: Some(2), ..USUAL });
}
