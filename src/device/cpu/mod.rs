//! The CPU as a device. It runs a program's steps one after another, each on all threads.

mod attention;
mod buffers;
mod cores;
mod delta;
mod executor;
mod experts;
mod matmul;
mod routing;
mod state;
mod steps;

use std::ops::Range;

use nibmul_kernels::Kernels;

use self::buffers::keep_outputs;
use self::cores::Cores;
use self::executor::{Executor, Scratch};
use self::state::State;
use self::steps::{Lowering, Step};
use super::{Batch, ContextParams, Device, Pool, pool};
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
        let rope_tables =
            RopeTables::new(&program.ropes(), |vector| Ok(weights.vector(vector).into()))?;
        let cores = Cores { kernels, pool, weights };
        Ok(Cpu { schedule, executor: Executor { cores, scratch, state, rope_tables } })
    }
}

pub struct Cpu {
    schedule: Schedule<Step>,
    executor: Executor,
}

impl Device for Cpu {
    fn forward(&mut self, batch: Batch<'_>) -> Result<()> {
        let Self { schedule, executor } = self;
        if executor.state.reach(batch.spans) {
            executor.cores.weights.reclaim(executor.state.untouched_bytes());
        }
        executor.rope_tables.fill(batch.positions(), &mut executor.scratch.rotations);
        executor.run(&schedule.all_tokens, 0..batch.tokens.len(), batch)?;
        for &value in &schedule.carried {
            keep_outputs(executor.scratch.buffers.write(value), value.width, batch);
        }
        executor.run(&schedule.outputs_only, 0..batch.outputs(), batch)
    }

    fn logits(&mut self, outputs: Range<usize>) -> Result<&mut [f32]> {
        // The head looks at no token's id or position.
        self.executor.run(&self.schedule.head, outputs, Batch { tokens: &[], spans: &[] })?;
        Ok(self.executor.scratch.buffers.write(self.schedule.layout.logits))
    }

    fn clear_state(&mut self, state: usize) -> Result<()> {
        self.executor.state.clear(state);
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.executor.state.copy(from, to);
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
