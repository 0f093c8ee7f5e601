//! Recording manifold-constrained hyper-connections (mHC), which replace the residual by four streams.

use super::recorder::Recorder;
use crate::error::Result;
use crate::program::{STREAMS, Sinkhorn, StreamWeights, Value};

/// The published models take 20.
const MOST_ITERATIONS: usize = 1000;

impl Recorder<'_> {
    /// Every stream starts as a copy of the `embeddings`.
    pub fn start_streams(&mut self, embeddings: Value) -> Result<Value> {
        match self.size("hyper_connection.count")? {
            STREAMS => Ok((1..STREAMS).fold(embeddings, |all, _| self.ops.join(all, embeddings))),
            other => self.keys.unsupported("hyper_connection.count", other),
        }
    }

    /// Runs a `block` on a mix of the streams, and mixes its output back into them.
    pub fn hyper_connect(
        &mut self,
        streams: Value,
        stem: &str,
        block: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let weights = self.stream_weights(streams, stem, StreamWeights::ALL)?;
        let x = self.ops.remix(streams, weights, None);
        let y = block(self, x)?;
        Ok(self.ops.remix(streams, weights, Some(y)))
    }

    /// The first `count` of the weights that `STEM_fn` projects from the streams.
    pub fn stream_weights(&mut self, streams: Value, stem: &str, count: usize) -> Result<Value> {
        const ITERATIONS: &str = "hyper_connection.sinkhorn_iterations";
        let iterations = self.size(ITERATIONS)?;
        if iterations > MOST_ITERATIONS {
            return self.keys.unsupported(ITERATIONS, iterations);
        }
        let sinkhorn = Sinkhorn {
            scales: self.vector(&format!("{stem}_scale.weight"), &[(count / STREAMS).min(3)])?,
            biases: self.vector(&format!("{stem}_base.weight"), &[count])?,
            iterations,
            epsilon: self.keys.required_factor("hyper_connection.epsilon", 0.0)?,
        };
        let normed = self.unweighted_rms_norm(streams, 1);
        let logits = self.linear(normed, &format!("{stem}_fn"), count)?;
        Ok(self.ops.stream_weights(logits, sinkhorn))
    }
}
