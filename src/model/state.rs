//! What a model remembers of the tokens so far.

use super::{Mixer, Model};
use crate::sys::{Arena, Buffer};

pub struct State {
    pub(super) layers: Vec<Memory>,
}

/// One layer's memory. What its mixer does not use is empty.
pub(super) struct Memory {
    /// Attention's keys and values. Later positions simply overwrite them.
    pub cache: Buffer<u16>,
    /// A delta net's state. It cannot be cut back to an earlier position, only restored.
    pub state: Buffer<f32>,
    saved: Buffer<f32>,
}

impl State {
    /// `restorable` makes room for [`State::save`].
    pub fn new(
        arena: &mut Arena,
        model: &Model,
        context: usize,
        batch: usize,
        restorable: bool,
    ) -> Self {
        let memory = |mixer: &Mixer| {
            let (cache, state) = match mixer {
                Mixer::Attention(attention) => (attention.heads.cache_len(context, batch), 0),
                Mixer::DeltaNet(net) => (0, net.recurrence.state_len()),
            };
            let saved = if restorable { state } else { 0 };
            Memory { cache: arena.take(cache), state: arena.take(state), saved: arena.take(saved) }
        };
        Self { layers: model.layers.iter().map(|layer| &layer.mixer).map(memory).collect() }
    }

    /// Whether going back takes [`State::restore`].
    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|memory| !memory.state.is_empty())
    }

    pub fn clear(&mut self) {
        self.layers.iter_mut().for_each(|memory| memory.state.fill(0.0));
    }

    pub fn save(&mut self) {
        self.layers.iter_mut().for_each(|memory| memory.saved.copy_from_slice(&memory.state));
    }

    /// Goes back to the last save, once.
    pub fn restore(&mut self) {
        self.layers
            .iter_mut()
            .for_each(|memory| std::mem::swap(&mut memory.state, &mut memory.saved));
    }
}
