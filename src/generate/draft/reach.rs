//! How much of the vocabulary a draft chooses from. The head is most of a draft's bytes, and a
//! vocabulary is roughly in order of frequency, so its start is enough for most texts.

const PARTS: usize = 8;
/// The weight of the latest token.
const RATE: f32 = 1.0 / 256.0;
/// A part pays for its rows if it has at least this share of the tokens.
const WORTH: f32 = 0.015;

pub struct Reach {
    vocabulary_len: usize,
    /// How many of the recent tokens each part had.
    counts: [f32; PARTS],
}

impl Reach {
    pub fn new(vocabulary_len: usize) -> Self {
        Self { vocabulary_len, counts: [0.0; _] }
    }

    pub fn observe(&mut self, token: u32) {
        // The floor keeps the counts from decaying into slow denormal numbers.
        self.counts.iter_mut().for_each(|count| *count = *count * (1.0 - RATE) + 1e-9);
        self.counts[token as usize / self.vocabulary_len.div_ceil(PARTS)] += 1.0;
    }

    /// The number of leading tokens that gains the most.
    pub fn tokens(&self) -> usize {
        let price = WORTH * self.counts.iter().sum::<f32>();
        let gain = |parts: usize| self.counts[..parts].iter().sum::<f32>() - price * parts as f32;
        let parts = (1..=PARTS).max_by(|&a, &b| gain(a).total_cmp(&gain(b))).unwrap_or(PARTS);
        self.vocabulary_len.min(parts * self.vocabulary_len.div_ceil(PARTS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_text_and_ignores_a_rare_control_token() {
        let mut reach = Reach::new(797);
        (0..400).for_each(|at| reach.observe(if at % 100 == 0 { 796 } else { at % 150 }));
        assert_eq!(reach.tokens(), 200);
        (0..40).for_each(|_| reach.observe(550));
        assert_eq!(reach.tokens(), 600);
    }
}
