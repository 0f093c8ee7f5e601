//! The forward pass, in the order in which it runs. It serves prefill and decode, on any device.

use std::ops::Range;

use super::{FeedForward, Mixer, Model};
use crate::device::{Batch, Device, Tokens};
use crate::error::Result;

impl Model {
    /// Runs a batch. Afterwards [`Model::logits`] can be had for its outputs.
    pub fn forward(&self, device: &mut dyn Device, batch: Batch<'_>) -> Result<()> {
        let scale = self.scales.residual;
        // After the last mixer, nothing needs the other tokens.
        let needed = |index: usize| {
            if index + 1 < self.layers.len() { Tokens::All } else { Tokens::Outputs }
        };

        device.embed(&self.embeddings, self.scales.embedding, batch)?;
        for (index, layer) in self.layers.iter().enumerate() {
            if let Some(experts) = layer.experts().filter(|experts| experts.router.early) {
                device.route(experts, needed(index))?;
            }

            device.norm(layer.mixer_norm)?;
            match &layer.mixer {
                Mixer::Attention(attention) => {
                    device.project(&[&attention.query, &attention.key, &attention.value])?;
                    device.attend(index, &attention.heads)?;
                    device.add_projection(&attention.output, scale)?;
                }
                Mixer::DeltaNet(net) => {
                    device.project(&[&net.channels, &net.gate, &net.step, &net.rate])?;
                    device.recur(index, &net.recurrence)?;
                    device.add_projection(&net.output, scale)?;
                }
            }
            if needed(index) == Tokens::Outputs {
                device.keep_outputs()?;
            }

            device.norm(layer.feed_forward_norm)?;
            if let Some(experts) = layer.experts().filter(|experts| !experts.router.early) {
                device.route(experts, Tokens::All)?;
            }
            if let Some(next) = self.layers.get(index + 1)
                && let Some(experts) = next.experts()
            {
                device.guess_route(experts, next.feed_forward_norm, needed(index + 1))?;
            }
            match &layer.feed_forward {
                FeedForward::Dense(glu) => {
                    device.gate(glu)?;
                    device.add_projection(&glu.down, scale)?;
                }
                FeedForward::Experts(experts) => device.add_experts(experts, scale)?,
            }
        }
        Ok(())
    }

    /// The logits of some of the last batch's outputs, one token after another.
    pub fn logits<'a>(
        &self,
        device: &'a mut dyn Device,
        outputs: Range<usize>,
    ) -> Result<&'a mut [f32]> {
        device.logits(self.output_norm, &self.head, self.scales.logit, outputs)
    }

    /// See [`Device::likeliest`].
    pub fn likeliest<'a>(
        &self,
        device: &'a mut dyn Device,
        outputs: Range<usize>,
    ) -> Result<Option<&'a [u32]>> {
        device.likeliest(self.output_norm, &self.head, self.scales.logit, outputs)
    }
}
