//! One sequence's tokens, and how far back the device's memory of them can be cut.
//!
//! Keys and values can be cut anywhere, unless a sliding window has overwritten them. Then, and
//! always with a recurrent state, the device can only return to a snapshot. So snapshots are taken
//! where the next prompt may branch off.

use super::plan::Workload;
use crate::device::{Batch, Device, Span};
use crate::error::Result;
use crate::program::Program;

/// The snapshots that a prompt can use. A plan with fewer leaves out the last ones.
pub const MARKS: usize = 3;
/// What a template puts after the last message is shorter than this. So few tokens are also not
/// worth the extra pass that a snapshot of a shared beginning costs.
const SHORT: usize = 64;
/// The tags that open an answer are fewer tokens than this.
const OPENING: usize = 16;
/// A long prompt with no turn to go by gets a snapshot this far from its end, where a question
/// about a shared text may begin.
const QUESTION: usize = 256;

pub struct Sequence {
    /// The number of its KV cache and of its recurrent state.
    index: usize,
    pub tokens: Vec<u32>,
    /// The tokens that the device has taken in. The rest are pending.
    position: usize,
    /// How many of those are still in `tokens`. It is fewer only between a branch and a rewind.
    valid: usize,
    /// The most that it has taken in since it last started from nothing.
    furthest: usize,
    /// The smallest ring of positions, and how many of them are beyond its window.
    ring: Option<(usize, usize)>,
    recurrent: bool,
    /// Whether its recurrent state is known to be zeros.
    is_clear: bool,
    /// The most tokens that its prompt is known to share with an earlier one.
    common: usize,
    /// Where the last message of its prompt ends. The conversation's next turn repeats that much.
    pub turn_end: usize,
    /// One for each mark, and with a recurrent state, then one for drafts.
    snapshots: Vec<Snapshot>,
}

/// A position of 0 stands for none.
struct Snapshot {
    state: usize,
    holds: usize,
    /// [`Sequence::furthest`] when it was taken.
    furthest: usize,
    wanted_at: usize,
}

impl Sequence {
    pub fn new(index: usize, program: &Program, workload: &Workload) -> Self {
        let Workload { recurrent, batch, context, .. } = *workload;
        let ring = program.smallest_window().map(|window| (window + batch, batch));
        let ring = ring.filter(|&(positions, _)| positions < context);
        let count = if recurrent || ring.is_some() { workload.snapshots_per_sequence() } else { 0 };
        let states = (workload.sequences + index * count..).take(count);
        Self {
            index,
            tokens: Vec::with_capacity(workload.context),
            position: 0,
            valid: 0,
            furthest: 0,
            ring,
            recurrent,
            is_clear: true,
            common: 0,
            turn_end: 0,
            snapshots: states
                .map(|state| Snapshot { state, holds: 0, furthest: 0, wanted_at: 0 })
                .collect(),
        }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn pending(&self) -> usize {
        self.tokens.len() - self.position
    }

    /// How many tokens of `prompt` would not have to be run again.
    pub fn reusable(&self, prompt: &[u32]) -> usize {
        self.reachable(self.shared(prompt))
    }

    /// The last token of a prompt is always run, for its logits.
    pub fn shared(&self, prompt: &[u32]) -> usize {
        self.tokens.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count()
    }

    /// The nearest position, at or before `limit`, that the device can return to.
    fn reachable(&self, limit: usize) -> usize {
        let position = limit.min(self.position);
        if self.can_cut_at(position) {
            return position;
        }
        let held = self.snapshots.iter().map(|snapshot| snapshot.holds);
        held.filter(|&held| held <= limit).max().unwrap_or(0)
    }

    /// Whether the device can go on from `position` as it is, without a snapshot.
    fn can_cut_at(&self, position: usize) -> bool {
        let overwritten = |(ring, slack)| self.furthest > ring && self.furthest - position > slack;
        (!self.recurrent || position == self.position) && !self.ring.is_some_and(overwritten)
    }

    /// Becomes `prompt`, keeps what it can, and plans the first `marks` snapshots.
    pub fn begin(
        &mut self,
        device: &mut dyn Device,
        prompt: &[u32],
        marks: usize,
        ends_turn: impl Fn(u32) -> bool,
    ) -> Result<()> {
        self.common = self.shared(prompt);
        self.branch(self.common, prompt[self.common..].iter().copied());
        self.rewind(device)?;
        self.plan_snapshots(device, 0, marks, ends_turn)
    }

    /// Copies all that `source` can give of this prompt. [`Self::plan_snapshots`] must follow.
    pub fn copy_from(
        &mut self,
        device: &mut dyn Device,
        source: &Self,
        marks: usize,
    ) -> Result<()> {
        let position = source.reusable(&self.tokens);
        self.is_clear = false;
        device.copy_kv(source.index, self.index, position)?;
        let (state, furthest) = source.state_at(position);
        device.copy_state(state, self.index)?;
        (self.position, self.valid, self.furthest) = (position, position, furthest);
        for (mark, snapshot) in (1..).zip(&mut self.snapshots) {
            // The shared beginning should outlast the conversation that it came from.
            let keeps_beginning = mark == MARKS && marks == MARKS && position >= SHORT;
            (snapshot.holds, snapshot.wanted_at) = (0, if keeps_beginning { position } else { 0 });
        }
        self.advance(device, 0)
    }

    /// The state from which the device can go on at a reachable `position`, and its `furthest`.
    fn state_at(&self, position: usize) -> (usize, usize) {
        let saved = self.snapshots.iter().find(|saved| saved.holds == position);
        let saved = saved.filter(|_| !self.can_cut_at(position));
        saved.map_or((self.index, self.furthest), |saved| (saved.state, saved.furthest))
    }

    /// Plans the first `marks` snapshots of a prompt that has `common` tokens with another's.
    pub fn plan_snapshots(
        &mut self,
        device: &mut dyn Device,
        common: usize,
        marks: usize,
        ends_turn: impl Fn(u32) -> bool,
    ) -> Result<()> {
        self.common = self.common.max(common);
        let (prompt, last) = (&self.tokens, self.tokens.len() - 1);
        let turns = || (1..=last).filter(|&at| ends_turn(prompt[at - 1]));
        // The next turn repeats all before the answer's opening, which loses its reasoning.
        let next_turn = turns().next_back().filter(|at| at + SHORT > last).unwrap_or(last);
        // Other conversations may begin as this one and the last did. Until that is seen, the first
        // long message is kept, also for a turn that drops the reasoning of several before it.
        let is_spare = self.snapshots.get(MARKS - 1).is_some_and(|snapshot| snapshot.holds == 0);
        let first_turn = turns().find(|&at| at >= self.position.max(SHORT));
        let question = next_turn.checked_sub(QUESTION).filter(|&at| at > self.position + QUESTION);
        let guess = first_turn.filter(|&at| at < next_turn).or(question).or(first_turn);
        let beginning = Some(self.common)
            .filter(|at| (self.position + SHORT..next_turn).contains(at))
            .or(guess.filter(|_| is_spare));
        // Where no token ends the last message, only an opened `<think>` and its line break change.
        let ends_message = next_turn < last && next_turn + OPENING > last;
        self.turn_end = if ends_message { next_turn } else { last.saturating_sub(1) };
        // The same prompt may come again.
        let repeat = Some(last).filter(|&last| last != next_turn);
        let places: [_; MARKS] = [Some(next_turn), repeat, beginning];
        let mut places = places.into_iter().take(marks);
        for snapshot in &mut self.snapshots {
            snapshot.wanted_at = places.next().flatten().unwrap_or(0);
        }
        self.advance(device, 0)
    }

    /// The pending tokens that can run in one pass: those up to the next snapshot.
    pub fn runnable(&self) -> &[u32] {
        let wanted = self.snapshots.iter().map(|snapshot| snapshot.wanted_at);
        let end = wanted.filter(|&at| at > self.position).min().unwrap_or(self.tokens.len());
        &self.tokens[self.position..end]
    }

    /// Notes that the device has taken in `count` more tokens.
    pub fn advance(&mut self, device: &mut dyn Device, count: usize) -> Result<()> {
        self.position += count;
        self.is_clear &= count == 0;
        self.valid = self.position;
        self.furthest = self.furthest.max(self.position);
        for snapshot in &mut self.snapshots {
            if snapshot.wanted_at == self.position && snapshot.holds != self.position {
                device.copy_state(self.index, snapshot.state)?;
                (snapshot.holds, snapshot.furthest) = (self.position, self.furthest);
            }
        }
        Ok(())
    }

    /// Prepares to take back some of the next pass.
    pub fn save_for_drafts(&mut self, device: &mut dyn Device) -> Result<()> {
        if let Some(snapshot) = self.snapshots.last_mut().filter(|_| self.recurrent) {
            snapshot.wanted_at = self.position;
        }
        self.advance(device, 0)
    }

    /// Rewinds to the last draft that stands, of a `span` that has just run. No token is pending again.
    pub fn drop_failed_drafts(&mut self, device: &mut dyn Device, span: Span) -> Result<()> {
        let has_failed = self.recurrent && span.sampled > 1 && self.valid < self.position;
        if let Some(snapshot) = self.snapshots.last_mut().filter(|_| has_failed) {
            let tokens = &self.tokens[span.position..self.valid];
            let spans = &[Span { tokens: tokens.len(), outputs: 0, sampled: 0, ..span }];
            (snapshot.holds, snapshot.wanted_at, self.position) = (0, 0, self.valid);
            device.roll_back(snapshot.state, Batch { tokens, spans, input: &[] })?;
        }
        self.rewind(device)
    }

    /// Replaces the tokens after the first `len`. [`Self::rewind`] must follow.
    pub fn branch(&mut self, len: usize, tokens: impl IntoIterator<Item = u32>) {
        self.tokens.truncate(len);
        self.tokens.extend(tokens);
        self.valid = self.valid.min(len);
    }

    /// Makes the device forget what was replaced. Any tokens that go with it are pending again.
    pub fn rewind(&mut self, device: &mut dyn Device) -> Result<()> {
        let position = self.reachable(self.valid);
        if position == 0 {
            if !self.is_clear {
                device.clear_state(self.index)?;
            }
            (self.furthest, self.is_clear) = (0, true);
        } else if !self.can_cut_at(position) {
            let state;
            (state, self.furthest) = self.state_at(position);
            device.copy_state(state, self.index)?;
        }
        for snapshot in self.snapshots.iter_mut().filter(|snapshot| snapshot.holds > position) {
            snapshot.holds = 0;
        }
        (self.position, self.valid) = (position, position);
        Ok(())
    }

    /// Makes the next prompt start from nothing.
    pub fn forget(&mut self) {
        self.branch(0, []);
        // A pass that failed has changed the state without advancing.
        self.is_clear = false;
    }
}
