//! The activations that the forward pass names, each as wide as its widest use.

use super::{FeedForward, Mixer, Model};
use crate::device::Activations;
use crate::sys::Arena;
use crate::weights::Dense;

pub struct Workspace {
    /// The residual stream.
    pub(super) x: Activations,
    pub(super) normed: Activations,
    pub(super) branch: Branch,
    pub logits: Activations,
}

/// What a mixer or a feed-forward part works in.
pub(super) struct Branch {
    pub projected: [Activations; 4],
    /// The input of its last projection.
    pub mixed: Activations,
    pub out: Activations,
}

impl Workspace {
    pub fn new(arena: &mut Arena, model: &Model, batch: usize, logit_rows: usize) -> Self {
        let (width, Widths { projected, mixed }) = (model.head.extent.columns, Widths::of(model));
        let mut batch_of = |width: usize| Activations::new(arena, batch * width);
        let [x, normed, out, mixed] = [width, width, width, mixed].map(&mut batch_of);
        let branch = Branch { projected: projected.map(batch_of), mixed, out };
        Self {
            x,
            normed,
            branch,
            logits: Activations::new(arena, logit_rows * model.vocabulary_len()),
        }
    }
}

#[derive(Default)]
pub(super) struct Widths {
    projected: [usize; 4],
    pub mixed: usize,
}

impl Widths {
    pub fn of(model: &Model) -> Self {
        let mut widths = Self::default();
        for layer in &model.layers {
            match &layer.mixer {
                Mixer::Attention(a) => widths.fit(&[&a.query, &a.key, &a.value], Some(&a.output)),
                Mixer::DeltaNet(d) => {
                    widths.fit(&[&d.channels, &d.gate, &d.step, &d.rate], Some(&d.output))
                }
            }
            let glu = match &layer.feed_forward {
                FeedForward::Dense(glu) => Some(glu),
                FeedForward::Experts(experts) => {
                    widths.fit(&[&experts.router.matrix], None);
                    experts.shared.as_ref().map(|(glu, _)| glu)
                }
            };
            if let Some(glu) = glu {
                widths.fit(&[&glu.gate], Some(&glu.down));
            }
        }
        widths
    }

    fn fit(&mut self, first: &[&Dense], last: Option<&Dense>) {
        for (width, matrix) in self.projected.iter_mut().zip(first) {
            *width = matrix.extent.rows.max(*width);
        }
        self.mixed = last.map_or(0, |matrix| matrix.extent.columns).max(self.mixed);
    }
}
