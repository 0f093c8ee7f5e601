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

#[derive(Clone, Copy)]
pub struct Limits {
    pub body: usize,
    pub connections: usize,
    /// The tokens of the answers that every admitted request may hold.
    answer_bytes: usize,
    /// Whether there is a budget.
    pub frugal: bool,
}

impl Limits {
    pub fn new(settings: &Settings, context: usize, frugal: bool) -> Self {
        let default = (128 << 10) + 16 * context;
        let body = settings.max_body.unwrap_or(if frugal { default } else { default.max(8 * MIB) });
        let spare = if frugal { SPARE_CONNECTIONS } else { 4 * SPARE_CONNECTIONS };
        let places = settings.parallel + settings.queue;
        let answer_bytes = places * size_of::<u32>() * context;
        Self { body, connections: places + spare, answer_bytes, frugal }
    }

    /// For the values of one body, and of one reply. Bodies are parsed one at a time.
    pub fn json_bytes(&self) -> usize {
        MIB + 20 * self.body
    }

    /// For rendering and tokenizing one prompt, besides what every plan has for that.
    pub fn text_bytes(&self) -> usize {
        48 * self.body
    }

    /// For all that is leased: bodies, requests that wait or run, and replies not yet sent.
    pub fn leased_bytes(&self) -> usize {
        self.answer_bytes + 8 * self.body + if self.frugal { 4 * MIB } else { 512 * MIB }
    }

    /// All that the server adds to a plan with a budget.
    pub fn plan_bytes(&self, parallel: usize, vocabulary: &Vocabulary) -> u64 {
        let (trie, building_it) = grammar::trie_bytes(vocabulary);
        let requests = self.connections * CONNECTION_BYTES
            // The template engine has a smaller copy of the values.
            + self.json_bytes() * 3 / 2
            + self.text_bytes()
            + self.leased_bytes()
            + grammar::PASSING_BYTES
            + parallel * grammar::RUNNING_BYTES
            + size_of::<f32>() * vocabulary.tokenizer.vocabulary_len();
        // The trie is built before the first request.
        (PROGRAM_BYTES + trie + requests.max(building_it)) as u64
    }
}

/// An amount of something, of which requests lease parts.
#[derive(Clone)]
pub struct Pool {
    free: Arc<AtomicUsize>,
    when_empty: &'static str,
}

/// Given back when it is dropped.
pub struct Lease {
    pool: Pool,
    amount: usize,
}

impl Pool {
    pub fn new(amount: usize, when_empty: &'static str) -> Self {
        Self { free: Arc::new(amount.into()), when_empty }
    }

    pub fn lease(&self, amount: usize) -> Result<Lease> {
        let mut lease = Lease { pool: self.clone(), amount: 0 };
        lease.grow(amount).map(|()| lease)
    }
}

impl Lease {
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
