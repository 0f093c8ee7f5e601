//! What a model asks of a device.

use super::{FeedForward, Mixer, Model};
use crate::device::{Demands, Memory, Mixture};
use crate::weights::Dense;

impl Model {
    pub fn demands(&self) -> Demands {
        let most = |size: fn(&Mixture) -> usize| self.mixtures().map(size).max().unwrap_or(0);
        let memory = |mixer: &Mixer| match mixer {
            Mixer::Attention(attention) => Memory::Cache(attention.heads.clone()),
            Mixer::DeltaNet(net) => Memory::State(net.recurrence.clone()),
        };
        let Widths { projected, mixed } = Widths::of(self);
        Demands {
            width: self.head.extent.columns,
            projected,
            mixed,
            vocabulary: self.vocabulary_len(),
            embeddings: self.embeddings.extent,
            experts: most(|mixture| mixture.bank.count),
            experts_used: most(|mixture| mixture.used),
            expert_hidden: most(|mixture| mixture.bank.first[2].columns),
            expert_hidden_words: most(|mixture| {
                let down = mixture.bank.first[2];
                down.format.encoding().words(down.columns)
            }),
            layers: self.layers.iter().map(|layer| memory(&layer.mixer)).collect(),
            rotary: self.rotary.clone(),
            epsilon: self.epsilon,
        }
    }
}

#[derive(Default)]
struct Widths {
    projected: [usize; 4],
    mixed: usize,
}

impl Widths {
    fn of(model: &Model) -> Self {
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
