//! Random valid programs, with random weights in a file.
//!
//! They have the runs of operations that devices fuse, and also near misses of those runs: a value
//! that is read twice, or read again after it could have been overwritten.

use std::collections::BTreeSet;

use fastrand::Rng;
use nibmul_kernels::{Activation, Format, Pairing};
use tempfile::NamedTempFile;

use crate::gguf::TensorInfo;
use crate::program::{
    Attention, Balance, Compressor, DeltaNet, Gating, Indexer, NgramHash, Norm, Program,
    ProgramBuilder, QkNorm, Rope, Router, Routing, Scan, ScanRule, Sinkhorn, StreamWeights,
    Temperature, Value,
};
use crate::weights::{Catalog, Dense, Vector};

pub const VOCABULARY: usize = 40;
/// The width of most values, so that nearly any can take the place of any other.
const WIDTH: usize = 32;
const EXPERTS: usize = 6;
/// The kinds of block that work on each token alone, and all kinds.
const KINDS: (u8, u8) = (19, 28);

pub struct RandomModel {
    pub program: Program,
    pub catalog: Catalog,
    _file: NamedTempFile,
}

struct Generator {
    rng: Rng,
    ops: ProgramBuilder,
    catalog: Catalog,
    bytes: Vec<u8>,
    /// The values of `WIDTH` that later operations may read, and those that none has read yet.
    values: Vec<Value>,
    unread: BTreeSet<Value>,
    routings: Vec<Routing>,
}

impl RandomModel {
    pub fn new(seed: u64) -> Self {
        let file = NamedTempFile::new().unwrap();
        let mut it = Generator {
            rng: Rng::with_seed(seed),
            ops: ProgramBuilder::default(),
            catalog: Catalog::new(vec![], vec![file.path().into()]),
            bytes: Vec::new(),
            values: Vec::new(),
            unread: BTreeSet::new(),
            routings: Vec::new(),
        };
        it.tensor("table", &[WIDTH, VOCABULARY], Format::F32, 1.0);
        let embeddings = it.ops.embed(it.catalog.embeddings("table", WIDTH).unwrap(), 0.75);
        let embeddings = if it.rng.u8(..4) == 0 { it.add_lookup(embeddings) } else { embeddings };
        let hidden = it.stage(embeddings, 24, true);
        it.ops.start_head(hidden);
        let x = it.stage(hidden, 3, false);
        let logits = it.linear(x, VOCABULARY);
        let logits = it.ops.scale(logits, if it.rng.bool() { 1.0 } else { 0.3 });
        std::fs::write(&file, &it.bytes).unwrap();
        Self { program: it.ops.finish(logits), catalog: it.catalog, _file: file }
    }
}

impl Generator {
    /// Adds a tensor of numbers from `-limit` to `limit` to the file and the catalog.
    fn tensor(&mut self, name: &str, shape: &[usize], format: Format, limit: f32) {
        let (len, offset) = (shape.iter().product::<usize>(), self.bytes.len() as u64);
        if format == Format::Q8_0 {
            for _ in 0..len / format.block_len() {
                self.bytes.extend(half::f16::from_f32(limit / 128.0).to_le_bytes());
                self.bytes.extend((0..format.block_len()).map(|_| self.rng.u8(..)));
            }
        } else {
            let values = (0..len).map(|_| (2.0 * self.rng.f32() - 1.0) * limit);
            self.bytes.extend(values.flat_map(f32::to_le_bytes));
        }
        let shape = shape.iter().map(|&size| size as u64).collect();
        let tensor = TensorInfo::new(name.into(), shape, format.into()).unwrap();
        self.catalog.insert(TensorInfo { offset, ..tensor });
    }

    fn matrices(&mut self, stem: &str, shape: &[usize]) {
        let format = if self.rng.bool() { Format::Q8_0 } else { Format::F32 };
        self.tensor(&format!("{stem}.weight"), shape, format, 1.5 / (shape[0] as f32).sqrt());
    }

    fn vector(&mut self, shape: &[usize]) -> Vector {
        self.tensor("vector", shape, Format::F32, 1.0);
        self.catalog.vector("vector", shape).unwrap()
    }

    fn norm(&mut self) -> Norm {
        Norm { weight: self.vector(&[WIDTH]), epsilon: 1e-3 * (1.0 + self.rng.f32()) }
    }

    fn activation(&mut self) -> Activation {
        use Activation::*;
        self.rng.choice([Silu, Relu, Sigmoid, Gelu, ClampedSwiglu]).unwrap()
    }

    /// Offers a value to later operations.
    fn offer(&mut self, value: Value) -> Value {
        if value.width == WIDTH {
            self.values.push(value);
        }
        value
    }

    /// An operation's input: often the newest value, and otherwise one of the last few.
    fn pick(&mut self) -> Value {
        let age = if self.rng.bool() { 0 } else { self.rng.usize(..self.values.len().min(6)) };
        let value = self.values[self.values.len() - 1 - age];
        self.unread.remove(&value);
        value
    }

    fn linear(&mut self, x: Value, width: usize) -> Value {
        self.matrices("linear", &[x.width, width]);
        if self.rng.bool() {
            self.tensor("linear.bias", &[width], Format::F32, 0.5);
        }
        let [matrix] = self.catalog.find("linear", x.width, [width]).unwrap();
        let limits = (self.rng.u8(..4) == 0).then_some([-0.5, 0.7]);
        let out = self.ops.linear(x, Dense { limits, ..self.catalog.add_dense(matrix) });
        self.offer(out)
    }

    /// Records up to `most` random blocks, and returns a value that all of them reach.
    fn stage(&mut self, input: Value, most: usize, may_mix_tokens: bool) -> Value {
        (self.values, self.unread, self.routings) = (vec![input], [input].into(), vec![]);
        for _ in 0..self.rng.usize(..=most) {
            let kind = self.rng.u8(..if may_mix_tokens { KINDS.1 } else { KINDS.0 });
            if let Some(out) = self.block(kind) {
                self.offer(out);
                self.unread.insert(out);
            }
        }
        let last = self.values[self.values.len() - 1];
        let others = std::mem::take(&mut self.unread).into_iter().filter(|&value| value != last);
        others.fold(last, |sum, value| self.ops.add(sum, value, 0.5))
    }

    fn block(&mut self, kind: u8) -> Option<Value> {
        let x = self.pick();
        Some(match kind {
            0 | 1 => {
                let norm = self.norm();
                self.ops.rms_norm(x, norm, self.rng.choice([1, 1, 1, 2]).unwrap())
            }
            2 => {
                // More products of one input than a device takes at once.
                for _ in 0..self.rng.usize(..5) {
                    let other = self.linear(x, WIDTH);
                    self.unread.insert(other);
                }
                self.linear(x, WIDTH)
            }
            3 => {
                let y = if self.rng.bool() { self.linear(x, WIDTH) } else { x };
                self.ops.scale(y, 0.7)
            }
            4 | 5 => {
                let total = self.pick();
                let y = if self.rng.bool() { self.linear(x, WIDTH) } else { x };
                self.ops.add(total, y, 0.6)
            }
            6 => {
                let (gate, up) = match self.rng.bool() {
                    true => (self.linear(x, WIDTH), self.linear(x, WIDTH)),
                    false => (self.pick(), x),
                };
                let activation = self.activation();
                self.ops.gate(activation, gate, up)
            }
            7 => self.gate_tokens(x),
            8 => {
                // Its experts come later, if at all.
                let routing = self.route(x);
                self.routings.push(routing);
                return None;
            }
            9 | 10 => self.experts(x),
            11 => {
                let factor = self.vector(&[1]);
                self.ops.scale_by(x, factor)
            }
            12 => self.ops.soft_cap(x, 1.5),
            13 => {
                let y = self.pick();
                self.ops.concat(2, x.columns(4, 10), y.columns(9, 6))
            }
            14 => self.streams(x),
            15 | 16 => self.stack(x),
            17 => self.remix(x),
            18 => {
                let (norm, biases) = (self.norm(), self.vector(&[WIDTH]));
                self.ops.layer_norm(x, norm, biases)
            }
            19 | 20 => self.attention(x),
            21 | 22 => self.latent_attention(x),
            23 => {
                let (taps, biases) = (self.vector(&[4, WIDTH]), self.vector(&[WIDTH]));
                self.ops.convolution(
                    x,
                    (taps, self.rng.bool().then_some(biases)),
                    self.rng.usize(1..4),
                )
            }
            24 => self.scan(x),
            25 => self.compress(x, 3),
            26 => self.ops.rotate(x, Rope::unscaled(Pairing::Adjacent, 8, 100.0), 2),
            _ => self.delta_net(x),
        })
    }

    fn add_lookup(&mut self, x: Value) -> Value {
        let hash = self.rng.bool().then(|| NgramHash {
            multipliers: vec![3, 7, 11],
            heads: vec![0..17, 17..40],
            separator: 0,
        });
        let width = if hash.is_some() { WIDTH / 2 } else { WIDTH };
        self.tensor("lookup", &[width, VOCABULARY], Format::F32, 1.0);
        let rows = self.ops.lookup(self.catalog.table("lookup", width).unwrap(), hash, 0.5);
        self.ops.add(x, rows, 1.0)
    }

    /// Makes two streams of `x`, and takes their mean again.
    fn streams(&mut self, x: Value) -> Value {
        let (y, other) = (self.pick(), self.pick());
        let (gates, both) = (self.ops.similarity(x, y, 2), self.ops.join(x, other));
        let streams = self.ops.inject(self.rng.bool().then_some(both), gates, y, 2.0);
        let streams = if self.rng.bool() { self.ops.add(streams, both, 0.5) } else { streams };
        self.ops.mean(streams, 2)
    }

    /// A stack of two matrices, beside an ordinary product of the same input.
    fn stack(&mut self, x: Value) -> Value {
        let y = self.pick();
        let both = self.ops.join(x, y);
        self.matrices("stack", &[WIDTH, WIDTH / 2, 2]);
        let stack = self.catalog.find_unbiased("stack", &[WIDTH, WIDTH / 2, 2]).unwrap();
        let by_head = self.ops.linear(both, self.catalog.add_dense(stack));
        let whole = self.linear(both, WIDTH);
        self.ops.gate(Activation::Silu, by_head, whole)
    }

    fn gate_tokens(&mut self, x: Value) -> Value {
        let (gate, y) = (self.linear(x, 1), self.pick());
        self.ops.gate_tokens(gate, y)
    }

    fn route(&mut self, x: Value) -> Routing {
        let logits = self.linear(x, EXPERTS);
        let gating =
            self.rng.choice([Gating::Softmax, Gating::Sigmoid, Gating::SqrtSoftplus]).unwrap();
        let (bias, groups) = (self.vector(&[EXPERTS]), self.rng.choice([1, 3]).unwrap());
        let balance = Some(Balance { bias, groups, groups_used: groups.min(2) });
        let balance = balance.filter(|_| gating != Gating::Softmax && self.rng.bool());
        let router = Router { gating, logit_scale: 0.8, balance, weight_sum: 1.25 };
        self.ops.route(logits, None, self.rng.usize(1..4), router)
    }

    fn experts(&mut self, x: Value) -> Value {
        let earlier = self.rng.choice(self.routings.clone()).filter(|_| self.rng.bool());
        let routing = earlier.unwrap_or_else(|| self.route(x));
        let shared = match self.rng.u8(..3) {
            0 => None,
            1 => Some(self.pick()),
            _ => Some(self.gate_tokens(x)).map(|gated| self.offer(gated)),
        };
        let hidden = WIDTH * self.rng.usize(1..3);
        self.matrices("gate", &[WIDTH, hidden, EXPERTS]);
        self.matrices("up", &[WIDTH, hidden, EXPERTS]);
        self.matrices("down", &[hidden, WIDTH, EXPERTS]);
        if self.rng.bool() {
            self.tensor("up.bias", &[hidden, EXPERTS], Format::F32, 0.5);
            self.tensor("down.scale", &[EXPERTS], Format::F32, 1.0);
        }
        let (shape, gated) = ([WIDTH, hidden, EXPERTS], self.rng.u8(..4) > 0);
        let mut weights = self.catalog.expert_weights(|part| part.into(), shape, gated).unwrap();
        weights.up.limits = (!gated || self.rng.bool()).then_some([-0.5, 0.7]);
        let activation = self.activation();
        self.ops.experts(x, routing, (weights, activation), shared)
    }

    fn attention(&mut self, x: Value) -> Value {
        let is_plain = |earlier: &Attention| earlier.latent.is_none() && !earlier.gated;
        if let Some(earlier) = self.ops.last_attention(is_plain).filter(|_| self.rng.bool()) {
            return self.ops.attend_again(x, earlier);
        }
        let (head_size, base) = (WIDTH / 2, self.rng.choice([100.0, 5000.0]).unwrap());
        let [query, key, sinks] = [head_size, head_size, 2].map(|len| self.vector(&[len]));
        let norm = QkNorm { query, key, values: self.rng.bool(), epsilon: 1e-3 };
        let rope = Rope::unscaled(Pairing::Halves, 8, base);
        let attention = Attention {
            qk_norm: self.rng.bool().then_some(norm),
            rope: (self.rng.u8(..4) > 0).then_some(rope),
            temperature: self.rng.bool().then_some(Temperature { scale: 0.3, period: 2 }),
            window: self.rng.bool().then_some(3),
            sinks: self.rng.bool().then_some(sinks),
            gated: self.rng.bool(),
            ..Attention::plain(2, 2, head_size, 0.5)
        };
        let qkv = attention.qkv_widths().map(|width| match width == WIDTH && self.rng.bool() {
            true => self.pick(),
            false => self.linear(x, width),
        });
        let blocks = (attention.window.is_none() && self.rng.bool()).then(|| {
            let key = self.linear(x, head_size);
            let (norm, rope) = (Some(norm), Some(rope));
            self.ops.indexer(
                [x, key],
                None,
                Indexer { heads: 2, head_size, top_blocks: 1, norm, rope },
            )
        });
        self.ops.attention(qkv, attention, blocks)
    }

    fn latent_attention(&mut self, x: Value) -> Value {
        let (queries, keys) = (self.linear(x, 2 * WIDTH), self.pick());
        let rope = Some(Rope::unscaled(Pairing::Adjacent, WIDTH / 2, 100.0));
        let attention =
            Attention { latent: Some(WIDTH / 2), rope, ..Attention::plain(2, 1, WIDTH, 0.3) };
        let compressed =
            self.rng.bool().then(|| (self.compress(x, Indexer::BLOCK), Indexer::BLOCK));
        let blocks = self.rng.bool().then(|| {
            let indexer =
                Indexer { heads: 2, head_size: WIDTH, top_blocks: 1, norm: None, rope: None };
            let weights = self.linear(x, 2);
            self.ops.indexer([queries, keys], Some(weights), indexer)
        });
        let attention = Attention { window: compressed.map(|_| 3), ..attention };
        self.ops.latent_attention([queries, keys], attention, blocks, compressed)
    }

    fn compress(&mut self, x: Value, ratio: usize) -> Value {
        let series = self.rng.usize(1..=2);
        let inputs = [(); 2].map(|()| self.linear(x, series * WIDTH));
        let biases = self.vector(&[series * WIDTH, ratio]);
        self.ops.compress(inputs, Compressor { ratio, series, biases })
    }

    /// Takes the quarters of `x` as four streams.
    fn remix(&mut self, x: Value) -> Value {
        let [scales, biases] = [3, StreamWeights::ALL].map(|len| self.vector(&[len]));
        let logits = self.linear(x, StreamWeights::ALL);
        let weights = self
            .ops
            .stream_weights(logits, Sinkhorn { scales, biases, iterations: 3, epsilon: 1e-3 });
        let collapsed = self.ops.remix(x, weights, None);
        self.ops.remix(x, weights, Some(collapsed))
    }

    fn scan(&mut self, x: Value) -> Value {
        let [skips, decay_rates, decay_biases] = [1, 1, WIDTH].map(|len| self.vector(&[len]));
        let rules = [ScanRule::Mamba { skips }, ScanRule::Kda { lower_bound: -2.0, epsilon: 1e-3 }];
        let (rule, size) = (self.rng.choice(rules).unwrap(), WIDTH);
        let scan = Scan {
            heads: 1,
            key_heads: 1,
            key_size: size,
            value_size: size,
            rule,
            decay_rates,
            decay_biases,
        };
        let inputs = scan.input_widths().map(|width| self.linear(x, width));
        let y = self.ops.scan(inputs, scan);
        // A random decay can be above 1.
        self.ops.soft_cap(y, 2.0)
    }

    fn delta_net(&mut self, x: Value) -> Value {
        let net = DeltaNet {
            key_heads: 1,
            value_heads: 1,
            head_size: WIDTH,
            tiled: true,
            conv_taps: self.vector(&[4, 3 * WIDTH]),
            decay_rates: self.vector(&[1]),
            alpha_biases: self.vector(&[1]),
            norm: self.norm(),
            gate: self.activation(),
        };
        let inputs = net.input_widths().map(|width| self.linear(x, width));
        let out = self.ops.delta_net(inputs, net);
        if self.rng.bool() {
            return out;
        }
        // The CPU convolves these in place, unless it sees that they are read again.
        let again = self.linear(inputs[0], WIDTH);
        self.ops.add(out, again, 1.0)
    }
}
