//! The CPU as a device. It runs a program's steps one after another, each on all threads.

mod attention;
mod buffers;
mod compress;
mod cores;
mod delta;
mod executor;
mod experts;
mod groups;
mod heads;
#[cfg(feature = "cuda")]
mod helper;
mod indexer;
mod matmul;
mod pieces;
mod routing;
mod scan;
mod sight;
mod state;
mod steps;
mod streams;

use std::ops::Range;

use nibmul_kernels::Kernels;

use self::buffers::keep_outputs;
use self::cores::Cores;
use self::executor::{Executor, Scratch};
#[cfg(feature = "cuda")]
pub use self::helper::{Helper, HelperSizes};
use self::state::State;
use self::steps::{Lowering, Step};
use super::journal::Journal;
use super::lookup::TableLookup;
use super::{Batch, ContextParams, Device, Pool, Span, pool};
use crate::error::Result;
use crate::program::{Program, RopeTables, Schedule};
use crate::sys::{Arena, Pages};
use crate::weights::{Traffic, Weights};

/// A program with the CPU's steps for it. It knows what memory they need, and can then be loaded.
pub struct CpuProgram<'a> {
    program: &'a Program,
    schedule: Schedule<Step>,
}

impl<'a> CpuProgram<'a> {
    pub fn new(program: &'a Program) -> Self {
        let mut lowering = Lowering::new(program, true);
        Self { program, schedule: Schedule::new(program, |ops, steps| lowering.lower(ops, steps)) }
    }

    /// The same with nothing fused, and a buffer for each value.
    #[cfg(test)]
    pub fn plain(program: &'a Program) -> Self {
        let mut lowering = Lowering::new(program, false);
        let schedule = Schedule::without_sharing(program, |ops, steps| lowering.lower(ops, steps));
        Self { program, schedule }
    }

    /// The memory that `load` takes for the KV caches and the recurrent states.
    pub fn state_bytes(&self, params: &ContextParams) -> u64 {
        Arena::measure(|arena| State::new(arena, self.program, params))
    }

    /// The rest of what it takes.
    pub fn scratch_bytes(&self, params: &ContextParams, threads: usize) -> u64 {
        let layout = &self.schedule.layout;
        Arena::measure(|arena| Scratch::new(arena, self.program, layout, params, threads))
            + (threads * pool::STACK_BYTES) as u64
            + TableLookup::bytes(self.program, params)
    }

    pub fn load(
        self,
        kernels: Kernels,
        pool: Pool,
        mut weights: Weights,
        params: &ContextParams,
    ) -> Result<Cpu> {
        let Self { program, schedule } = self;
        let state = Arena::allocate(Pages::Small, |arena| State::new(arena, program, params))?;
        weights.lend(state.untouched_bytes())?;
        let scratch = Arena::allocate(Pages::Huge, |arena| {
            Scratch::new(arena, program, &schedule.layout, params, pool.threads())
        })?;
        let rope_tables = RopeTables::new(&program.ropes(), params.context, |vector| {
            Ok(weights.vector(vector).into())
        })?;
        let lookup = TableLookup::new(weights.disks(), program, params)?;
        let cores = Cores::new(kernels, pool, weights);
        Ok(Cpu {
            schedule,
            executor: Executor {
                cores,
                scratch,
                state,
                rope_tables,
                lookup,
                journal: Journal::new(program, params),
            },
            output_spans: Vec::with_capacity(params.sequences),
            outputs_need_positions: program.outputs_need_positions(),
        })
    }
}

pub struct Cpu {
    schedule: Schedule<Step>,
    executor: Executor,
    output_spans: Vec<Span>,
    outputs_need_positions: bool,
}

impl Device for Cpu {
    fn forward(&mut self, batch: Batch<'_>) -> Result<()> {
        let Self { schedule, executor, output_spans, outputs_need_positions } = self;
        if executor.state.reach(batch.spans) {
            executor.cores.weights.reclaim(executor.state.untouched_bytes());
        }
        executor.rope_tables.fill(batch.positions(), &mut executor.scratch.rotations);
        executor.journal.begin(batch);
        executor.run(&schedule.all_tokens, 0..batch.tokens.len(), batch)?;
        for &value in &schedule.carried {
            keep_outputs(executor.scratch.buffers.write(value), value.width, batch);
        }
        output_spans.clear();
        output_spans.extend(batch.output_spans());
        // Only the lookups read a token's id, and they are done.
        let outputs = Batch { spans: output_spans, ..Batch::default() };
        if *outputs_need_positions {
            executor.rope_tables.fill(outputs.positions(), &mut executor.scratch.rotations);
        }
        executor.run(&schedule.outputs_only, 0..batch.outputs(), outputs)
    }

    fn logits(&mut self, outputs: Range<usize>) -> Result<&mut [f32]> {
        // The head looks at no token's id or position.
        self.executor.run(&self.schedule.head, outputs, Batch::default())?;
        Ok(self.executor.scratch.buffers.write(self.schedule.layout.logits))
    }

    fn hidden(&mut self, output: usize) -> Result<&[f32]> {
        let buffers = &mut self.executor.scratch.buffers;
        buffers.rows = output..output + 1;
        Ok(buffers.write(self.schedule.layout.hidden))
    }

    fn limit_logits(&mut self, tokens: usize) {
        let Schedule { head, layout, .. } = &mut self.schedule;
        let Some(Step::Linears(linears)) = head.last_mut().map(|last| &mut last.step) else {
            unreachable!("the head ends with its matrix")
        };
        (linears[0].matrix.extent.rows, linears[0].out.width, layout.logits.width) =
            (tokens, tokens, tokens);
    }

    fn roll_back(&mut self, snapshot: usize, kept: Batch<'_>) -> Result<()> {
        let executor = &mut self.executor;
        executor
            .state
            .recurrent
            .iter_mut()
            .for_each(|states| states.swap(snapshot, kept.spans[0].sequence));
        executor.rope_tables.fill(kept.positions(), &mut executor.scratch.rotations);
        executor.run_again(&self.schedule.all_tokens, kept)
    }

    fn copy_kv(&mut self, from: usize, to: usize, positions: usize) -> Result<()> {
        let Executor { state, cores, lookup, .. } = &mut self.executor;
        lookup.iter_mut().for_each(|lookup| lookup.copy_history(from, to, positions));
        if state.reach(&[Span { sequence: to, tokens: positions, ..Span::default() }]) {
            cores.weights.reclaim(state.untouched_bytes());
        }
        state.copy_kv(from, to, positions);
        Ok(())
    }

    fn clear_state(&mut self, state: usize) -> Result<()> {
        self.executor.state.clear(state);
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.executor.state.copy(&mut self.executor.cores.pool, from, to);
        Ok(())
    }

    fn cancel(&mut self) {
        self.executor.cores.weights.cancel();
    }

    fn traffic(&self) -> Traffic {
        self.executor.cores.weights.traffic()
    }

    fn trace(&mut self) -> Option<&mut Vec<Vec<u32>>> {
        Some(&mut self.executor.cores.weights.trace)
    }
}
