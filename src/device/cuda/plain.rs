//! Recording the launches for the operations that are not fused with others.

use nibmul_cuda::{self as cuda, Effect, Matrix, Region};
use nibmul_kernels::Pairing;

use super::executor::Executor;
use super::layout;
use super::steps::Source;
use crate::program::{
    AttentionOp, Columns, Compress, Concat, Convolution, DeltaNetOp, IndexerOp, Inject, Linear, Op,
    QkNorm, Remix, Rope, STREAMS, ScanOp, ScanRule, Sinkhorn, StreamWeights,
};

impl Executor {
    pub(super) fn run_op(&mut self, op: &Op) {
        let (region, rows) = (|value| self.work.region(value), self.work.rows.len());
        match *op {
            // The host looks these up, and sends them with the batch.
            Op::Embed(_) | Op::Lookup(_) | Op::Input { .. } => {}
            Op::RmsNorm { x, norm, groups, out } => {
                let source = self.source(Source { x, norm: Some(norm) });
                self.gpu.grouped_rms_norm(&source, groups, region(out));
            }
            Op::LayerNorm { x, norm, biases, out } => {
                let source = self.source(Source { x, norm: Some(norm) });
                self.gpu.layer_norm(&source, self.resident.vector(biases), region(out));
            }
            Op::Linear(ref stack) => self.multiply_stack(stack),
            Op::ScaleBy { x, factor, out } => {
                self.gpu.scale_by(region(x), self.resident.vector(factor), region(out));
            }
            Op::SoftCap { x, cap, out } => self.gpu.soft_cap(region(x), cap, region(out)),
            Op::Concat(Concat { groups, first, second, out }) => {
                let columns = |Columns { x, start, len }| cuda::Columns {
                    values: region(x),
                    width: x.width / groups,
                    start,
                    len,
                };
                let parts = [columns(first), second.map(columns).unwrap_or_default()];
                self.gpu.concat(rows * groups, parts, region(out));
            }
            Op::Mean { x, out } => {
                self.gpu.mean([rows, x.width / out.width, out.width], region(x), region(out));
            }
            Op::Inject(Inject { total, gates, y, scale, out }) => {
                let (shape, gates) = ([rows, gates.width, y.width], (region(gates), scale));
                self.gpu.inject(shape, total.map(region), gates, region(y), region(out));
            }
            Op::Similarity { x, y, out } => {
                let shape = [rows, out.width, x.width / out.width];
                self.gpu.similarity(shape, [x, y].map(region), region(out));
            }
            Op::StreamWeights(StreamWeights { logits, sinkhorn, out }) => {
                let Sinkhorn { scales, biases, iterations, epsilon } = sinkhorn;
                let [scales, biases] = [scales, biases].map(|it| self.resident.vector(it));
                let sinkhorn = &cuda::Sinkhorn { scales, biases, iterations, epsilon };
                self.gpu.stream_weights([rows, out.width], sinkhorn, region(logits), region(out));
            }
            Op::Remix(Remix { streams, weights, block, out }) => {
                let (shape, weights) =
                    ([rows, streams.width / STREAMS], (region(weights), weights.width));
                self.gpu.remix(shape, region(streams), weights, block.map(region), region(out));
            }
            Op::Rotate { x, rope, groups, out } => {
                let rope = (&self.heads(None, Some(rope)), self.feed.rotations(Some(rope)));
                self.gpu.rotate([rows, groups, x.width / groups], rope, region(x), region(out));
            }
            Op::Scan(ref op) => self.scan(op),
            Op::Compress(Compress { values, gates, compressor, state, out }) => {
                let layer = cuda::Compressor {
                    size: out.width,
                    ratio: compressor.ratio,
                    series: compressor.series,
                    biases: self.resident.vector(compressor.biases),
                    states: self.state.starting_at_layer(state),
                    stride: self.state.words,
                };
                self.gpu.compress(&layer, [values, gates].map(region), region(out));
            }
            Op::Attention(ref op) => self.attend(op),
            Op::Indexer(ref op) => self.index(op),
            Op::DeltaNet(ref op) => self.delta_net(op),
            Op::Convolution(Convolution { x, taps, biases, dilation, state, out }) => {
                let layer = cuda::Convolution {
                    channels: x.width,
                    dilation,
                    taps: self.resident.vector(taps),
                    biases: biases.map(|biases| self.resident.vector(biases)),
                    states: self.state.starting_at_layer(state),
                    stride: self.state.words,
                };
                self.gpu.convolve(&layer, region(x), region(out));
            }
            Op::Route(route) => self.gpu.route(&self.route(route)),
            Op::Scale { .. }
            | Op::Add { .. }
            | Op::Gate { .. }
            | Op::GateTokens { .. }
            | Op::Experts(_) => {
                unreachable!("these have steps of their own")
            }
        }
    }

    /// A stack runs as experts, of which every token chooses each, with its own group as the input.
    fn multiply_stack(&mut self, stack: &Linear) {
        let (work, groups, extent) = (&self.work, stack.groups(), stack.matrix.extent);
        let (tokens, rows, columns) = (work.rows.len(), extent.rows / groups, extent.columns);
        let table = work.group_tables.iter().find(|(count, _)| *count == groups);
        let &(_, chosen) = table.expect("every number of groups has a table");
        let routing = cuda::Routing {
            tokens,
            experts: groups,
            used: groups,
            chosen,
            weights: Region::default(),
        };
        let slots = cuda::ExpertSlots {
            all: self.resident.dense[stack.matrix.id],
            slot_bytes: Matrix::bytes(extent.format, rows, columns),
            slot_of: None,
        };
        let source = cuda::Source {
            values: work.region(stack.x),
            rows: tokens * groups,
            columns,
            norm: None,
        };
        let matrix = self.resident.matrix(&stack.matrix).slice(0..rows);
        let product = cuda::Product::new(matrix, Effect::Store(1.0), work.region(stack.out));
        self.gpu.multiply_experts(&work.scratch, &source, product, (&slots, &routing));
    }

    fn heads(&self, norm: Option<QkNorm>, rope: Option<Rope>) -> cuda::Heads {
        cuda::Heads {
            norms: norm.map(|norm| [norm.query, norm.key].map(|it| self.resident.vector(it))),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            rotated: rope.map_or(0, |rope| rope.dimensions),
            pairing: rope.map_or(Pairing::Halves, |rope| rope.pairing),
        }
    }

    fn attend(&mut self, op: &AttentionOp) {
        let (attention, region) = (&op.attention, |value| self.work.region(value));
        let layer = cuda::Attention {
            shape: layout::kv_shape(op, &self.params),
            cache: self.state.kv_caches[op.cache],
            scale: attention.scale,
            window: attention.window,
            heads: self.heads(attention.qk_norm, attention.rope),
            norms_values: attention.qk_norm.is_some_and(|norm| norm.values),
            temperature: attention.temperature.map(|it| (it.scale, it.period)),
            sinks: attention.sinks.map(|sinks| self.resident.vector(sinks)),
            gated: attention.gated,
        };
        let inputs = cuda::AttentionInputs {
            queries: region(op.queries),
            keys: op.keys.map(region),
            values: op.values.map(region),
            blocks: op.blocks.map(|blocks| (region(blocks), blocks.width - 1)),
            rotations: self.feed.rotations(attention.rope),
            compressed: op.compressed.map(|it| cuda::Compressed {
                entries: region(it.entries),
                ratio: it.ratio,
                cache: self.state.pooled_keys[it.cache],
            }),
        };
        self.gpu.attend(&self.work.scratch, &layer, &inputs, region(op.out));
    }

    fn index(&mut self, op: &IndexerOp) {
        let &IndexerOp { queries, key, weights, ref indexer, cache, state, out } = op;
        let layer = cuda::Indexer {
            shape: layout::index_shape(indexer, self.params.context),
            heads: self.heads(indexer.norm, indexer.rope),
            cache: self.state.pooled_keys[cache],
            sums: self.state.starting_at_layer(state),
            stride: self.state.words,
        };
        let inputs = [(queries, indexer.rope), (key, indexer.key_rope())]
            .map(|(value, rope)| (self.work.region(value), self.feed.rotations(rope)));
        let (scratch, out) = (&self.work.scratch, self.work.region(out));
        let weights = weights.map(|weights| self.work.region(weights));
        self.gpu.choose_blocks(scratch, &layer, inputs, weights, out);
    }

    fn scan(&mut self, &ScanOp { inputs, ref scan, state, out }: &ScanOp) {
        let layer = cuda::Scan {
            heads: scan.heads,
            key_heads: scan.key_heads,
            key_size: scan.key_size,
            value_size: scan.value_size,
            rule: match scan.rule {
                ScanRule::Mamba { skips } => {
                    cuda::ScanRule::Mamba { skips: self.resident.vector(skips) }
                }
                ScanRule::Kda { lower_bound, epsilon } => {
                    cuda::ScanRule::Kda { lower_bound, epsilon }
                }
            },
            decay_rates: self.resident.vector(scan.decay_rates),
            decay_biases: self.resident.vector(scan.decay_biases),
            states: self.state.starting_at_layer(state),
            stride: self.state.words,
        };
        let inputs = inputs.map(|value| self.work.region(value));
        self.gpu.scan(&layer, inputs, self.work.region(out));
    }

    fn delta_net(&mut self, &DeltaNetOp { inputs, ref net, state, out }: &DeltaNetOp) {
        let layer = cuda::DeltaNet {
            shape: layout::delta_shape(net),
            states: self.state.starting_at_layer(state),
            stride: self.state.words,
            tiled: net.tiled,
            taps: self.resident.vector(net.conv_taps),
            decay_rates: self.resident.vector(net.decay_rates),
            alpha_biases: self.resident.vector(net.alpha_biases),
            norm: self.resident.vector(net.norm.weight),
            epsilon: net.norm.epsilon,
            gate: net.gate,
        };
        let inputs = inputs.map(|value| self.work.region(value));
        self.gpu.delta_net(&layer, inputs, self.work.region(out));
    }
}
