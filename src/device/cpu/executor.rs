//! Running each step.

use std::ops::Range;

use nibmul_kernels::Grid;

use super::attention;
use super::buffers::{Buffers, View, keep_outputs};
use super::cores::{self, Cores};
use super::experts::ExpertScratch;
use super::matmul::{Encoded, MOST_MATRICES};
use super::routing::{self, Groups};
use super::state::State;
use super::steps::{Prefetch, Request, Step};
use crate::device::{Batch, ContextParams};
use crate::error::Result;
use crate::program::{Experts, Layout, Op, Program, RopeTables, Route, Scheduled};
use crate::sys::{Arena, Buffer};

/// All the memory that lasts only for one pass.
pub(super) struct Scratch {
    pub buffers: Buffers,
    encoded: Encoded,
    /// The batch's RoPE tables.
    pub rotations: Buffer<f32>,
    /// Attention's queries and results, for each thread.
    tiles: Buffer<f32>,
    groups: Groups,
    experts: ExpertScratch,
}

impl Scratch {
    pub fn new(
        arena: &mut Arena,
        program: &Program,
        layout: &Layout,
        params: &ContextParams,
        threads: usize,
    ) -> Self {
        Self {
            buffers: Buffers::new(arena, layout, params),
            encoded: Encoded::new(arena, params.batch, program.widest_matmul_input()),
            rotations: arena.take(params.batch * RopeTables::token_len(&program.ropes())),
            tiles: arena.take(threads * attention::TILE_LEN),
            groups: Groups::new(arena, program, params.batch),
            experts: ExpertScratch::new(arena, program, params.batch),
        }
    }
}

/// All that the steps work with.
pub(super) struct Executor {
    pub cores: Cores,
    pub scratch: Scratch,
    pub state: State,
    pub rope_tables: RopeTables,
}

impl Executor {
    pub fn run(
        &mut self,
        steps: &[Scheduled<Step>],
        rows: Range<usize>,
        batch: Batch<'_>,
    ) -> Result<()> {
        self.scratch.buffers.rows = rows;
        for Scheduled { copy, step } in steps {
            if let Some((from, to)) = *copy {
                let ([from], [to]) = self.scratch.buffers.open([from], [to]);
                to.copy_from_slice(from.values);
            }
            self.run_step(step, batch)?;
        }
        Ok(())
    }

    fn run_step(&mut self, step: &Step, batch: Batch<'_>) -> Result<()> {
        let Self { cores, state, scratch: Scratch { buffers, encoded, groups, .. }, .. } = self;
        match step {
            Step::Plain(op) => self.run_op(op, batch)?,
            Step::Linears(linears) => {
                let outs: [_; MOST_MATRICES] = std::array::from_fn(|i| Some(linears.get(i)?.out));
                let ([x], outs) = buffers.open([linears[0].x], outs);
                cores.linears(encoded, x, linears.iter().map(|linear| &linear.matrix).zip(outs))?;
            }
            Step::Glu { gate, up, activation, out } => {
                let ([x], [gates, out]) = buffers.open([gate.x], [gate.out, *out]);
                cores.glu(encoded, x, [(&gate.matrix, gates), (&up.matrix, out)], *activation)?;
            }
            Step::DeltaNet { op, convolved } => {
                let (net, states) = (&op.net, &mut state.recurrent[op.state]);
                let mut channels = Grid::new(buffers.write(*convolved), convolved.width);
                for span in batch.spans {
                    cores.convolve(
                        net,
                        &mut states[span.sequence],
                        channels.take_tokens(span.tokens),
                    );
                }
                let [_, z, alpha, beta] = op.inputs;
                let (inputs, [out]) = buffers.open([*convolved, z, alpha, beta], [op.out]);
                let mut out = Grid::new(out, op.out.width);
                for (span, rows) in batch.span_rows() {
                    let inputs = inputs.map(|all| all.slice(rows.clone()));
                    let state = &mut states[span.sequence];
                    cores.delta_rule(net, state, inputs, out.take_tokens(span.tokens));
                }
            }
            Step::Request(Request { ids, moe, outputs_only, starts_reads }) => {
                let ids = bytemuck::cast_slice(buffers.read(*ids).values);
                groups.request(&mut cores.weights, moe, ids, outputs_only.then_some(batch));
                if *starts_reads {
                    cores.weights.start_reads();
                }
            }
            Step::Prefetch(prefetch) => self.prefetch(prefetch, batch)?,
        }
        Ok(())
    }

    /// The plain form of each operation.
    fn run_op(&mut self, op: &Op, batch: Batch<'_>) -> Result<()> {
        let Self { cores, scratch, state, rope_tables } = self;
        let Scratch { buffers, encoded, rotations, tiles, groups, experts } = scratch;
        match *op {
            Op::Embed(ref embed) => cores.embed(embed, batch.tokens, buffers.write(embed.out))?,
            Op::RmsNorm { x, norm, out } => {
                let ([x], [out]) = buffers.open([x], [out]);
                cores.rms_norm(x, norm, out);
            }
            Op::Scale { factor, out, .. } => cores::scale(buffers.write(out), factor),
            Op::Add { y, scale, out, .. } => {
                let ([y], [out]) = buffers.open([y], [out]);
                cores.add(out, scale, y);
            }
            Op::Gate { activation, gate, out, .. } => {
                let ([gates], [out]) = buffers.open([gate], [out]);
                cores.gate(activation, gates, out);
            }
            Op::GateTokens { gate, out, .. } => {
                let ([gates], [values]) = buffers.open([gate], [out]);
                cores::gate_tokens(gates, values, out.width);
            }
            Op::Attention(ref op) => {
                let (qkv, [out]) = buffers.open(op.qkv, [op.out]);
                let (attention, tokens) = (&op.attention, batch.tokens.len());
                let tables = attention.rope.map_or(0..0, |rope| rope_tables.locate(&rope, tokens));
                let inputs = attention::Inputs { batch, qkv, rotations: &rotations[tables] };
                cores.attend(attention, inputs, &mut state.kv_caches[op.cache], tiles, out);
            }
            Op::Route(Route { logits, gating, out }) => {
                let ([logits], [ids, weights]) = buffers.open([logits], [out.ids, out.weights]);
                let ids = bytemuck::cast_slice_mut(ids);
                routing::route(cores.kernels, gating, logits, out.ids.width, ids, weights);
            }
            Op::Experts(Experts { x, routing, ref moe, shared, out }) => {
                let ([x, weights], [out]) = buffers.open([x, routing.weights], [out]);
                cores.run_experts(moe, groups, experts, encoded, x)?;
                cores.combine_experts(groups, experts, weights, shared.is_some(), out);
            }
            Op::Linear(_) | Op::DeltaNet(_) => unreachable!("these have steps of their own"),
        }
        Ok(())
    }

    fn prefetch(&mut self, prefetch: &Prefetch, batch: Batch<'_>) -> Result<()> {
        let Self { cores, scratch: Scratch { buffers, encoded, groups, .. }, .. } = self;
        let &Prefetch { residual, norm, ref router, gating, ref moe, outputs_only } = prefetch;
        if !cores.weights.wants_prefetch(&router.matrix) {
            return Ok(());
        }
        let ([residual], [x, logits]) = buffers.open([residual], [router.x, router.out]);
        match norm {
            Some(norm) => cores.rms_norm(residual, norm, x),
            None => x.copy_from_slice(residual.values),
        }
        let values = if outputs_only { keep_outputs(x, residual.width, batch) } else { x };
        let x = View { values, ..residual };
        let logits = &mut logits[..x.tokens() * router.out.width];
        cores.linears(encoded, x, [(&router.matrix, &mut *logits)])?;
        let logits = View { values: logits, width: router.out.width };
        groups.prefetch(cores.kernels, &mut cores.weights, moe, gating, logits);
        Ok(())
    }
}
