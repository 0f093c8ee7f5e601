//! Weights on their way to the GPU, copied while kernels run.
//!
//! A piece goes from a pinned buffer to a staging buffer on the copy stream. The main stream then
//! arranges it, so every write to a matrix is in order with the launches that read it.

use crate::pinned::Event;
use crate::{Gpu, Matrix, Pinned, Region, Result};

pub struct Link {
    /// Both are used in turn.
    pinned: Vec<Pinned>,
    /// Each staging buffer, and the event after which it is free again.
    staging: Vec<(Region, Event)>,
    pieces: usize,
}

impl Link {
    /// The host fills one while the others are being copied.
    const PINNED: usize = 4;

    pub fn host_bytes(piece_bytes: usize) -> usize {
        Self::PINNED * Pinned::footprint(piece_bytes)
    }

    /// Copies can run as many pieces ahead of the kernels as there are `staging` buffers.
    pub fn new(gpu: &mut Gpu, staging: &[Region]) -> Result<Self> {
        let with_event = |&region| Ok((region, Event::new(&gpu.context)?));
        Ok(Self {
            staging: staging.iter().map(with_event).collect::<Result<_>>()?,
            pinned: (0..Self::PINNED)
                .map(|_| gpu.pinned(staging[0].bytes))
                .collect::<Result<_>>()?,
            pieces: 0,
        })
    }

    /// Starts to fill `matrix`, after the work so far. `write` gives its bytes as a file has them.
    pub fn send(
        &mut self,
        gpu: &mut Gpu,
        matrix: &Matrix,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        self.pieces += 1;
        let pinned = &mut self.pinned[self.pieces % Self::PINNED];
        let (staging, is_free) = &self.staging[self.pieces % self.staging.len()];
        let blocks = staging.slice(0..matrix.file_bytes());
        // The GPU gets its work before the host turns to copying.
        gpu.start()?;
        write(&mut pinned.bytes()?[..blocks.bytes]);
        is_free.hold_back(gpu.copy_stream)?;
        gpu.send_on(gpu.copy_stream, blocks, pinned)?;
        pinned.copied.hold_back(gpu.stream)?;
        gpu.arrange(matrix, blocks)?;
        is_free.record(gpu.stream)
    }
}
