//! What a device sends back for a batch's outputs, checked for damage.

use std::ops::Range;

use crate::device::Device;
use crate::error::{Result, fail};

/// One of the two is empty.
#[derive(Default)]
pub struct Rows<'a> {
    pub logits: &'a mut [f32],
    /// If every request is greedy, a GPU sends only each row's argmax.
    pub argmax: &'a [u32],
}

pub enum Row<'a> {
    Logits(&'a mut [f32]),
    Argmax(u32),
}

impl<'a> Rows<'a> {
    /// Takes the first `count`, of a vocabulary of `width`.
    pub fn take(&mut self, count: usize, width: usize) -> impl Iterator<Item = Row<'a>> + use<'a> {
        let logits = self.logits.split_off_mut(..count * width).unwrap_or_default();
        let argmax = self.argmax.split_off(..count).unwrap_or_default();
        logits.chunks_mut(width).map(Row::Logits).chain(argmax.iter().copied().map(Row::Argmax))
    }
}

/// See [`Device::logits`].
pub fn logits(device: &mut dyn Device, outputs: Range<usize>) -> Result<&mut [f32]> {
    let logits = device.logits(outputs)?;
    check_finite(logits.iter().fold(true, |finite, logit| finite & logit.is_finite()))?;
    Ok(logits)
}

/// See [`Device::hidden`].
pub fn hidden(device: &mut dyn Device, output: usize) -> Result<&[f32]> {
    let hidden = device.hidden(output)?;
    check_finite(hidden.iter().all(|value| value.is_finite())).map(|()| hidden)
}

/// See [`Device::argmax`].
pub fn argmax(device: &mut dyn Device, outputs: Range<usize>) -> Result<Option<&[u32]>> {
    let tokens = device.argmax(outputs)?;
    check_finite(!tokens.is_some_and(|tokens| tokens.contains(&u32::MAX)))?;
    Ok(tokens)
}

fn check_finite(finite: bool) -> Result<()> {
    if !finite {
        fail!(
            InvalidModel,
            "the model computed NaN or infinity, so its weights are damaged: download it again"
        );
    }
    Ok(())
}
