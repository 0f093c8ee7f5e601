//! The server's share of the budget, and the leases that keep requests within it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::failure::{Failure, Result};
use super::{Settings, grammar};
use crate::generate::Vocabulary;

const MIB: usize = crate::size::MIB as usize;
/// The code and the threads that only the server uses.
const PROGRAM_BYTES: usize = 6 * MIB;
/// hyper's buffers for reading and for writing are each this large, so it also bounds the headers.
pub const BUFFER_BYTES: usize = 16 << 10;
const CONNECTION_BYTES: usize = 3 * BUFFER_BYTES;
/// Connections beyond those that run or queue: for health checks, and to be told 503.
const SPARE_CONNECTIONS: usize = 32;
/// The most that memory to spare adds to those. Many systems allow a process only 1,024 files.
const MORE_CONNECTIONS: usize = 448;
/// What one byte of a body may take: as JSON values, in the template's smaller copy of those, and
/// while it is rendered and tokenized.
const JSON_PER_BYTE: usize = 20;
const COPY_PER_BYTE: usize = JSON_PER_BYTE / 2;
const TEXT_PER_BYTE: usize = 48;
/// The most that a template takes when no budget limits it.
const TEMPLATE_BYTES: usize = 256 * MIB;
/// What the leases may hold beyond the least, when there is no budget.
const UNBUDGETED_BYTES: usize = 512 * MIB;

/// Each starts at what the smallest budget allows, and grows with the memory to spare.
#[derive(Clone, Copy)]
pub struct Limits {
    pub body: usize,
    pub connections: usize,
    /// For rendering and tokenizing one prompt, besides what every plan has for that.
    pub text_bytes: usize,
    /// For the pool: bodies, requests that wait or run, growing grammars, and replies not yet sent.
    pub leased_bytes: usize,
    /// How many times larger a grammar may be than under the smallest budget. With 0 they are that
    /// small, and there is no room to compile one while another runs. `None` is without a budget.
    pub grammar_scale: Option<usize>,
}

impl Limits {
    fn least(settings: &Settings, context: usize) -> Self {
        let body = settings.max_body.unwrap_or((128 << 10) + 16 * context);
        let places = settings.parallel + settings.queue;
        Self {
            body,
            connections: places + SPARE_CONNECTIONS,
            text_bytes: TEXT_PER_BYTE * body,
            leased_bytes: places * size_of::<u32>() * context + 8 * body + 4 * MIB,
            grammar_scale: Some(0),
        }
    }

    /// `spare` is what a budget leaves beyond [`Self::least_bytes`], or `None` without one.
    ///
    /// Prompts are prepared and grammars compiled one at a time, so each of the two gets a fixed
    /// share: up to a third, and no more than it can use. The pool has all the rest.
    pub fn new(settings: &Settings, context: usize, spare: Option<u64>) -> Self {
        let least = Self::least(settings, context);
        let bytes = spare.and_then(|spare| spare.try_into().ok()).unwrap_or(usize::MAX);
        let (third, per_byte) = (bytes / 3, JSON_PER_BYTE + COPY_PER_BYTE + TEXT_PER_BYTE);

        let longest = settings.max_body.unwrap_or(8 * MIB);
        let more_body = longest.saturating_sub(least.body).min(third / per_byte);
        let for_template = TEMPLATE_BYTES.min(third - per_byte * more_body);
        let scale = (third / (2 * grammar::PASSING_BYTES)).min(grammar::LARGEST_SCALE);
        let more_connections = MORE_CONNECTIONS.min(third / 8 / CONNECTION_BYTES);
        let taken = per_byte * more_body
            + for_template
            + 2 * scale * grammar::PASSING_BYTES
            + more_connections * CONNECTION_BYTES;
        let more_leased = spare.map_or(UNBUDGETED_BYTES + 8 * more_body, |_| bytes - taken);
        Self {
            body: least.body + more_body,
            connections: least.connections + more_connections,
            text_bytes: least.text_bytes + TEXT_PER_BYTE * more_body + for_template,
            leased_bytes: least.leased_bytes + more_leased,
            grammar_scale: spare.map(|_| scale),
        }
    }

    /// For the values of one body, and of one reply. Bodies are parsed one at a time.
    pub fn json_bytes(&self) -> usize {
        MIB + JSON_PER_BYTE * self.body
    }

    /// All that the server adds to a plan under the smallest budget.
    pub fn least_bytes(settings: &Settings, context: usize, vocabulary: &Vocabulary) -> u64 {
        let (least, (trie, building_it)) =
            (Self::least(settings, context), grammar::trie_bytes(vocabulary));
        let requests = least.connections * CONNECTION_BYTES
            + least.json_bytes() * (JSON_PER_BYTE + COPY_PER_BYTE) / JSON_PER_BYTE
            + least.text_bytes
            + least.leased_bytes
            + grammar::PASSING_BYTES
            + settings.parallel * grammar::RUNNING_BYTES
            + size_of::<f32>() * vocabulary.tokenizer.vocabulary_len();
        // The trie is built before the first request.
        (PROGRAM_BYTES + trie + requests.max(building_it)) as u64
    }
}

/// An amount of something, of which requests lease parts.
#[derive(Clone)]
pub struct Pool {
    free: Arc<AtomicUsize>,
    size: usize,
    when_empty: &'static str,
}

/// Given back when it is dropped.
pub struct Lease {
    pool: Pool,
    amount: usize,
}

impl Pool {
    pub fn new(amount: usize, when_empty: &'static str) -> Self {
        Self { free: Arc::new(amount.into()), size: amount, when_empty }
    }

    pub fn empty_lease(&self) -> Lease {
        Lease { pool: self.clone(), amount: 0 }
    }

    pub fn lease(&self, amount: usize) -> Result<Lease> {
        let mut lease = self.empty_lease();
        lease.grow(amount).map(|()| lease)
    }
}

impl Lease {
    /// Whether it could grow to `amount` if no other lease held anything.
    pub fn could_hold(&self, amount: usize) -> bool {
        amount <= self.pool.size
    }

    pub fn grow_to(&mut self, amount: usize) -> Result<()> {
        self.grow(amount.saturating_sub(self.amount))
    }

    pub fn grow(&mut self, amount: usize) -> Result<()> {
        let taken = self.pool.free.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(amount));
        taken.map_err(|_| Failure::busy(self.pool.when_empty))?;
        self.amount += amount;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.free.fetch_add(self.amount, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The most that requests can hold at once under these limits.
    fn worst_case(limits: Limits) -> usize {
        limits.connections * CONNECTION_BYTES
            + (JSON_PER_BYTE + COPY_PER_BYTE) * limits.body
            + limits.text_bytes
            + limits.leased_bytes
            + 2 * limits.grammar_scale.unwrap() * grammar::PASSING_BYTES
    }

    #[test]
    fn spare_memory_is_all_given_out_and_at_last_lifts_every_limit() {
        let settings = Settings { parallel: 4, queue: 32, ..Settings::default() };
        let limits = |spare: Option<usize>| Limits::new(&settings, 4096, spare.map(|it| it as u64));
        for spare in [1, MIB, 73 * MIB, 500 * MIB, 3800 * MIB] {
            assert_eq!(worst_case(limits(Some(spare))), worst_case(limits(Some(0))) + spare);
        }
        let (roomy, free) = (limits(Some(3800 * MIB)), limits(None));
        let fixed = |it: Limits| (it.body, it.connections, it.text_bytes);
        assert_eq!(
            (fixed(roomy), roomy.grammar_scale),
            (fixed(free), Some(grammar::LARGEST_SCALE))
        );
        assert!(roomy.leased_bytes >= free.leased_bytes);
    }
}
