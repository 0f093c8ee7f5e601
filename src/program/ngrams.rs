//! Hashing the last few tokens to rows of an n-gram embedding table.

use std::ops::Range;

/// Each *head* hashes the last two or more tokens to one row in its own part of the table.
#[derive(Clone, Debug)]
pub struct NgramHash {
    /// One for the token itself, and then one for each before it.
    pub multipliers: Vec<u64>,
    /// The rows of each head: first those of the bigrams, then of the trigrams, and so on.
    pub heads: Vec<Range<u64>>,
    /// No n-gram reaches back past this token, which also stands for what is before the first.
    pub separator: u32,
}

impl NgramHash {
    /// The row of each head for the last of `tokens`.
    pub fn rows(&self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        let (&last, earlier) = tokens.split_last().expect("there is a token");
        let earlier = earlier.iter().rev().copied().take_while(|&token| token != self.separator);
        let earlier = earlier.chain(std::iter::repeat(self.separator));
        let first = u64::from(last).wrapping_mul(self.multipliers[0]);
        let hashes =
            earlier.zip(&self.multipliers[1..]).scan(first, |hash, (token, &multiplier)| {
                *hash ^= u64::from(token).wrapping_mul(multiplier);
                Some(*hash)
            });
        let heads = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        hashes.zip(heads).flat_map(|(hash, heads)| {
            heads.iter().map(move |rows| (rows.start + hash % (rows.end - rows.start)) as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ngram_stops_at_the_separator_and_at_the_start() {
        let hash = NgramHash {
            multipliers: vec![1, 16, 256],
            heads: vec![0..4096, 5000..9096],
            separator: 9,
        };
        let rows = |tokens| Vec::from_iter(hash.rows(tokens));
        assert_eq!(rows(&[4, 3, 2, 1]), [0x21, 5000 + 0x321]);
        assert_eq!(rows(&[4, 3, 9, 1]), [0x91, 5000 + 0x991]);
        assert_eq!(rows(&[1]), rows(&[4, 3, 9, 1]));
        assert_eq!(rows(&[4, 3, 2, 9]), [0x29, 5000 + 0x329]);
    }
}
