//! Activations on their way between the GPU and the CPU. Each way takes one copy.

use nibmul_cuda::{Gpu, GpuArena, Pinned, Region};

use crate::error::Result;

/// The most floats or ids that go each way.
#[derive(Clone, Copy)]
pub struct Sizes {
    to_host: usize,
    to_gpu: usize,
}

impl Sizes {
    /// Enough for all of some messages to the host, and for the answer to each.
    pub fn largest(messages: impl Iterator<Item = [usize; 2]>) -> Self {
        let [to_host, to_gpu] = messages.fold([0; 2], |a, b| [a[0].max(b[0]), a[1].max(b[1])]);
        Self { to_host, to_gpu }
    }

    pub fn regions(self, arena: &mut GpuArena) -> [Region; 2] {
        [self.to_host, self.to_gpu].map(|words| arena.take_words(words))
    }

    pub fn host_bytes(self) -> u64 {
        (Pinned::footprint(4 * self.to_host) + Pinned::footprint(4 * self.to_gpu)) as u64
    }
}

/// The CPU's answer for a layer of experts has a row number for each choice, and from this word
/// on, the rows.
pub fn first_output(choices: usize) -> usize {
    choices.next_multiple_of(GpuArena::ALIGNMENT / 4)
}

/// Each way has a buffer at both ends.
pub struct Handover {
    pub outbox: Region,
    pub received: Pinned,
    pub answer: Pinned,
    pub inbox: Region,
}

impl Handover {
    pub fn new(gpu: &mut Gpu, [outbox, inbox]: [Region; 2]) -> Result<Self> {
        let (received, answer) = (gpu.pinned(outbox.bytes())?, gpu.pinned(inbox.bytes())?);
        Ok(Self { outbox, received, answer, inbox })
    }

    /// Starts the GPU's work so far, as a graph if it `repeats`, and then a copy of `from`.
    pub fn fetch(&mut self, gpu: &mut Gpu, from: Region, repeats: bool) -> Result<()> {
        if repeats {
            gpu.start_as_graph()?;
        }
        Ok(gpu.fetch(&mut self.received, from)?)
    }

    /// Starts to copy so many `words` of the answer, and returns where they will be.
    pub fn send(&mut self, gpu: &mut Gpu, words: usize) -> Result<Region> {
        let to = self.inbox.rows(0..words, 1);
        gpu.send(to, &mut self.answer)?;
        Ok(to)
    }
}
