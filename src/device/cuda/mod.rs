//! An NVIDIA GPU as a device. Its steps only record launches, so that a whole pass of decode can
//! start as one CUDA graph when its logits are asked for.
//!
//! `split.rs` chooses the weights that stay on the host. For those, `experts.rs` and `dense.rs` have
//! the CPU help, and a pass is then a graph for each stretch between two hand-overs.

mod dense;
mod executor;
mod experts;
mod feed;
mod handover;
mod host;
mod layout;
mod load;
mod plain;
mod program;
mod resident;
mod split;
mod steps;
mod support;
mod trials;
mod upload;

use std::ops::Range;

use nibmul_cuda::Region;

use self::executor::Executor;
use self::host::Host;
pub use self::load::HostShare;
pub use self::program::CudaProgram;
pub use self::split::{Home, Split};
use self::steps::Step;
use super::{Batch, Device};
use crate::error::{Error, Result};
use crate::program::Schedule;
use crate::setting::Setting;
use crate::weights::Traffic;

/// Passes of up to this many tokens come again and again, as when drafts are checked.
const REPLAYED_TOKENS: usize = 8;

pub struct Cuda {
    schedule: Schedule<Step>,
    executor: Executor,
}

impl From<nibmul_cuda::Error> for Error {
    fn from(error: nibmul_cuda::Error) -> Self {
        Self::Gpu(error.to_string())
    }
}

/// The error for a GPU that cannot be opened.
pub fn unusable(error: nibmul_cuda::Error) -> Error {
    Error::Gpu(format!("cannot use CUDA, because {error}: use {}", Setting::Cpu))
}

impl Cuda {
    /// Records the head, and returns where its logits will be.
    fn run_head(&mut self, outputs: Range<usize>) -> Result<Region> {
        self.executor.run(&self.schedule.head, outputs)?;
        Ok(self.executor.work.region(self.schedule.layout.logits))
    }

    /// Starts the pass, and fetches its result.
    fn receive(&mut self, result: Region) -> Result<&mut [u32]> {
        let Executor { gpu, feed, repeats, .. } = &mut self.executor;
        if std::mem::take(repeats) {
            gpu.start_as_graph()?;
        }
        feed.receive(gpu, result)
    }
}

impl Device for Cuda {
    fn forward(&mut self, batch: Batch<'_>) -> Result<()> {
        let Self { schedule, executor } = self;
        let (tokens, outputs) = (batch.tokens.len(), batch.outputs());
        executor.repeats = outputs == tokens && tokens <= REPLAYED_TOKENS.max(batch.spans.len());
        if let Some(host) = &mut executor.host {
            host.prepare(&mut executor.gpu, &executor.slots)?;
        }

        executor.journal.begin(batch);
        executor.work.rows = 0..tokens;
        executor.feed.send(&mut executor.gpu, &executor.work, batch)?;
        executor.run(&schedule.all_tokens, 0..tokens)?;
        // No logits will be asked for, so the pass ends here.
        if outputs == 0 {
            return Ok(executor.gpu.finish()?);
        }
        for &value in &schedule.carried {
            let (all, width) = (executor.work.region(value), value.width);
            for (from, to) in batch.output_moves() {
                executor.gpu.copy_rows(all.rows(to, width), all.rows(from, width), width);
            }
        }
        executor.feed.turn_to_outputs(&mut executor.gpu);
        executor.run(&schedule.outputs_only, 0..outputs)
    }

    fn logits(&mut self, outputs: Range<usize>) -> Result<&mut [f32]> {
        let logits = self.run_head(outputs)?;
        self.receive(logits).map(bytemuck::cast_slice_mut)
    }

    fn argmax(&mut self, outputs: Range<usize>) -> Result<Option<&[u32]>> {
        let (rows, logits) = (outputs.len(), self.run_head(outputs)?);
        let tokens = self.executor.work.argmax.rows(0..rows, 1);
        self.executor.gpu.argmax(logits, rows, self.schedule.layout.logits.width, tokens);
        Ok(Some(self.receive(tokens)?))
    }

    fn hidden(&mut self, output: usize) -> Result<&[f32]> {
        self.executor.work.rows = output..output + 1;
        let row = self.executor.work.region(self.schedule.layout.hidden);
        Ok(bytemuck::cast_slice(self.receive(row)?))
    }

    fn limit_logits(&mut self, tokens: usize) {
        let Schedule { head, layout, .. } = &mut self.schedule;
        let Some(Step::Multiply { products, .. }) = head.last_mut().map(|last| &mut last.step)
        else {
            unreachable!("the head ends with its matrix")
        };
        (products[0].matrix.extent.rows, products[0].target.out.width, layout.logits.width) =
            (tokens, tokens, tokens);
    }

    fn roll_back(&mut self, snapshot: usize, kept: Batch<'_>) -> Result<()> {
        let Executor { gpu, state, .. } = &mut self.executor;
        gpu.copy(state.recurrent_state(kept.spans[0].sequence), state.recurrent_state(snapshot))?;
        self.executor.run_again(&self.schedule.all_tokens, kept)
    }

    /// A GPU copies a whole cache in less time than a copy for each head would take to launch.
    fn copy_kv(&mut self, from: usize, to: usize, positions: usize) -> Result<()> {
        let Executor { gpu, state, feed, .. } = &mut self.executor;
        feed.copy_history(from, to, positions);
        let mut caches = state.caches_of(to).zip(state.caches_of(from));
        Ok(caches.try_for_each(|(to, from)| gpu.copy(to, from))?)
    }

    fn clear_state(&mut self, state: usize) -> Result<()> {
        Ok(self.executor.gpu.zero(self.executor.state.recurrent_state(state))?)
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        let Executor { gpu, state, .. } = &mut self.executor;
        let mut parts = state.parts_of(to).zip(state.parts_of(from));
        Ok(parts.try_for_each(|(to, from)| gpu.copy(to, from))?)
    }

    fn cancel(&mut self) {
        self.executor.gpu.discard();
        self.executor.host.iter_mut().for_each(Host::cancel);
    }

    fn gpu_bytes_in_use(&self) -> Option<u64> {
        Some(self.executor.gpu.info().total_bytes - self.executor.gpu.free_bytes().ok()?)
    }

    fn traffic(&self) -> Traffic {
        let Executor { host, resident_hits, .. } = &self.executor;
        let mut traffic =
            host.as_ref().map(|host| host.helper.weights().traffic()).unwrap_or_default();
        traffic.experts.hits += resident_hits;
        traffic.experts.gpu_hits += resident_hits;
        traffic
    }
}
