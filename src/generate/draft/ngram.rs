//! Drafting by n-gram lookup: it drafts what followed the latest tokens the last time.

use super::MAX_BATCH;

/// A shorter match is too often chance.
const SHORTEST_MATCH: usize = 3;
const LONGEST_MATCH: usize = 12;

/// Drafts more after a success and less after a failure.
pub struct Ngrams {
    len: usize,
    /// The match that a draft needs. It grows while drafts keep failing.
    needed: usize,
}

impl Ngrams {
    pub fn new() -> Self {
        Self { len: 3, needed: SHORTEST_MATCH }
    }

    /// Extends `tokens` with up to `most` drafts.
    pub fn propose(&self, tokens: &mut Vec<u32>, most: usize) {
        let Some((&last, history)) = tokens.split_last() else { return };
        let matched = |at: usize| {
            let pairs = history[..at].iter().rev().zip(history.iter().rev());
            1 + pairs.take(LONGEST_MATCH - 1).take_while(|(a, b)| a == b).count()
        };
        let places = (0..history.len()).filter(|&at| history[at] == last);
        let best = places.map(|at| (matched(at), at + 1)).max();
        if let Some((_, start)) = best.filter(|&(len, _)| len >= self.needed) {
            // A short cycle runs past the end of the history, and goes on in the drafts.
            for at in start..start + self.len.min(most) {
                tokens.push(tokens[at]);
            }
        }
    }

    pub fn learn(&mut self, proposed: usize, accepted: usize) {
        (self.len, self.needed) = match accepted {
            _ if proposed == 0 => return,
            0 => (1.max(self.len / 2), LONGEST_MATCH.min(self.needed + 1)),
            _ if accepted == proposed => {
                ((MAX_BATCH - 1).min(2 * self.len + 1), SHORTEST_MATCH.max(self.needed - 1))
            }
            _ => (accepted.max(self.len / 2), self.needed),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drafts(drafter: &Ngrams, history: &[u32], next: u32, most: usize) -> Vec<u32> {
        let mut tokens = [history, &[next]].concat();
        drafter.propose(&mut tokens, most);
        tokens.split_off(history.len() + 1)
    }

    #[test]
    fn it_follows_the_longest_match_and_backs_off() {
        let (mut drafter, history) = (Ngrams::new(), [1, 2, 3, 4, 5, 6, 7, 9, 3, 8, 8, 1, 2]);
        assert_eq!(drafts(&drafter, &history, 3, 15), [4, 5, 6]);
        assert_eq!(drafts(&drafter, &history, 3, 2), [4, 5]);
        assert_eq!(drafts(&drafter, &[1, 2, 1, 2, 1], 2, 15), [1, 2, 1]);
        assert!(drafts(&drafter, &history, 8, 15).is_empty());
        drafter.learn(3, 3);
        assert_eq!(drafts(&drafter, &history, 3, 15).len(), 7);
        drafter.learn(7, 0);
        assert!(drafts(&drafter, &history, 3, 15).is_empty());
    }
}
