//! Launching `kernels/streams.cu`.

use crate::launch::Shape;
use crate::{Gpu, Region, raw};

/// The residual streams that the kernels mix.
const STREAMS: usize = 4;
const ALL_WEIGHTS: usize = STREAMS * (2 + STREAMS);

/// How a projection of the streams becomes the weights that mix them.
#[derive(Clone, Copy, Debug)]
pub struct Sinkhorn {
    pub scales: Region,
    pub biases: Region,
    pub iterations: usize,
    pub epsilon: f32,
}

impl Gpu {
    /// Each of the `tokens` has `width` logits: for all its weights, or only for collapsing.
    pub fn stream_weights(
        &mut self,
        [tokens, width]: [usize; 2],
        sinkhorn: &Sinkhorn,
        logits: Region,
        out: Region,
    ) {
        let owner = self.owner;
        assert!([STREAMS, ALL_WEIGHTS].contains(&width));
        let job = raw::StreamWeights {
            logits: owner.words(logits, tokens * width),
            scales: owner.words(sinkhorn.scales, (width / STREAMS).min(3)),
            biases: owner.words(sinkhorn.biases, width),
            out: owner.words(out, tokens * width),
            epsilon: sinkhorn.epsilon,
            width: width as i32,
            iterations: sinkhorn.iterations as i32,
            unused: 0,
        };
        self.pending.push(Shape::new(c"stream_weights", [tokens, 1, 1], 32), &job);
    }

    /// Mixes streams of `width` with a `block`'s output, or without one, collapses them.
    pub fn remix(
        &mut self,
        [tokens, width]: [usize; 2],
        streams: Region,
        (weights, weights_width): (Region, usize),
        block: Option<Region>,
        out: Region,
    ) {
        let owner = self.owner;
        assert!(weights_width >= block.map_or(STREAMS, |_| ALL_WEIGHTS));
        let job = raw::Remix {
            streams: owner.words(streams, tokens * STREAMS * width),
            weights: owner.words(weights, tokens * weights_width),
            block: owner.words(block, tokens * width),
            out: owner.words(out, tokens * block.map_or(1, |_| STREAMS) * width),
            width: width as i32,
            weights_width: weights_width as i32,
        };
        self.pending.push(Shape::new(c"remix", [tokens, width.div_ceil(128), 1], 128), &job);
    }
}
