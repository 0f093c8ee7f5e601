//! What a device sends back for a batch's outputs.

/// One of the two is empty.
#[derive(Default)]
pub struct Rows<'a> {
    pub logits: &'a mut [f32],
    /// If every request is greedy, a GPU sends only these tokens.
    pub likeliest: &'a [u32],
}

pub enum Row<'a> {
    Logits(&'a mut [f32]),
    Likeliest(u32),
}

impl<'a> Rows<'a> {
    /// Takes the first `count`, of a vocabulary of `width`.
    pub fn take(&mut self, count: usize, width: usize) -> impl Iterator<Item = Row<'a>> + use<'a> {
        let logits = self.logits.split_off_mut(..count * width).unwrap_or_default();
        let likeliest = self.likeliest.split_off(..count).unwrap_or_default();
        logits
            .chunks_mut(width)
            .map(Row::Logits)
            .chain(likeliest.iter().copied().map(Row::Likeliest))
    }
}
