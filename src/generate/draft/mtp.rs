//! Drafting with the model's own MTP block, which runs as a second, small device.
//!
//! After each pass, the block takes in every token that stands, to fill its own KV cache. The last
//! of those gives the first draft. Nothing that the block computes can change an answer.

use std::time::{Duration, Instant};

use nibmul_kernels::Kernels;

use super::pace::Pace;
use super::reach::Reach;
use crate::device::{Batch, ContextParams, Device, Span};
use crate::error::Result;
use crate::generate::embed::FinalNorm;
use crate::generate::rows;
use crate::model::MtpBlock;

/// A later draft stands too seldom to pay for itself.
pub const MOST_DRAFTS: usize = 3;

pub struct Mtp {
    pub device: Box<dyn Device>,
    /// What the model's hidden state passes through on its way to the block.
    norm: Option<FinalNorm>,
    kernels: Kernels,
    batch: usize,
    /// The widths of a hidden state, and of the whole head.
    width: usize,
    head_len: usize,
    /// The rows that wait for the block's next pass, and those that its drafts make for the one after.
    queue: Queue,
    next: Queue,
    /// For each sequence, its drafts so far, and how many it wants.
    drafts: Vec<(Vec<u32>, usize)>,
    reach: Reach,
    /// Without this, a pass always has the most drafts.
    pub pace: Option<Pace>,
    /// The time that the latest drafts took, unless the block also took in part of a prompt.
    drafting: Option<Duration>,
}

struct Queue {
    spans: Vec<Span>,
    tokens: Vec<u32>,
    states: Vec<f32>,
}

impl Queue {
    fn new(rows: usize, width: usize) -> Self {
        Self {
            spans: Vec::with_capacity(rows),
            tokens: Vec::with_capacity(rows),
            states: Vec::with_capacity(rows * width),
        }
    }

    /// Adds a row. Its logits are needed if it `is_output`, which only a sequence's last row can be.
    fn push(
        &mut self,
        sequence: usize,
        position: usize,
        (token, state): (u32, &[f32]),
        is_output: bool,
    ) {
        if self.spans.last().is_none_or(|span| span.sequence != sequence) {
            self.spans.push(Span { sequence, position, ..Span::default() });
        }
        let span = self.spans.last_mut().expect("there is one now");
        (span.tokens, span.outputs) = (span.tokens + 1, is_output.into());
        self.tokens.push(token);
        self.states.extend_from_slice(state);
    }

    fn batch(&self) -> Batch<'_> {
        Batch { tokens: &self.tokens, spans: &self.spans, input: &self.states }
    }

    fn clear(&mut self) {
        self.spans.clear();
        self.tokens.clear();
        self.states.clear();
    }
}

impl Mtp {
    /// What it takes on the host, besides its device.
    pub fn bytes(block: &MtpBlock, params: &ContextParams) -> u64 {
        (4 * (2 * params.batch + 2) * block.program.hidden.width) as u64
    }

    pub fn new(
        device: Box<dyn Device>,
        (block, params): (&MtpBlock, &ContextParams),
        (norm, kernels): (Option<FinalNorm>, Kernels),
        adapts: bool,
    ) -> Self {
        let width = block.program.hidden.width;
        Self {
            device,
            norm,
            kernels,
            batch: params.batch,
            width,
            head_len: block.program.logits.width,
            queue: Queue::new(params.batch, width),
            next: Queue::new(params.batch, width),
            drafts: (0..params.sequences).map(|_| (Vec::with_capacity(MOST_DRAFTS), 0)).collect(),
            reach: Reach::new(block.program.embed().table.rows),
            pace: adapts.then(Pace::new),
            drafting: None,
        }
    }

    /// The drafts that follow the last token that a sequence sampled.
    pub fn drafts(&self, sequence: usize) -> &[u32] {
        &self.drafts[sequence].0
    }

    /// Notes the time of a pass whose `spans` only decoded.
    pub fn note_pass(&mut self, spans: &[Span], time: Duration) {
        // At the end of an answer, a pass has fewer drafts than were asked for.
        let drafts = spans.iter().map(|span| span.tokens - 1).max().unwrap_or(0);
        if let (Some(pace), Some(drafting)) = (&mut self.pace, self.drafting) {
            pace.note_pass(spans.len(), drafts, (time + drafting).as_secs_f64());
        }
    }

    /// Takes in a pass of the `model`, in which every token was an output. For each of its spans,
    /// `sequences` has all the tokens so far, and the most drafts that are wanted after them.
    /// A pass has `room` for so many drafts of each.
    pub fn follow<'a>(
        &mut self,
        model: &mut dyn Device,
        room: usize,
        sequences: impl Iterator<Item = (Span, &'a [u32], usize)>,
    ) -> Result<()> {
        let (started, mut first) = (Instant::now(), 0);
        let room = room.min(MOST_DRAFTS);
        let count = self.pace.as_mut().map_or(room, |pace| pace.drafts(room));
        let mut only_decoded = true;
        for (span, tokens, most) in sequences {
            only_decoded &= span.sampled == span.tokens;
            let (drafts, wanted) = &mut self.drafts[span.sequence];
            drafts.clear();
            *wanted = count.min(most);
            let rows = first_row(span)..tokens.len().min(span.position + span.tokens + 1);
            for position in rows.clone() {
                let is_output = position + 1 == rows.end && count.min(most) > 0;
                self.push(model, (span, first), (position, tokens[position]), is_output)?;
                if self.queue.tokens.len() == self.batch {
                    self.run()?;
                }
            }
            first += span.outputs;
        }
        while !self.queue.tokens.is_empty() || !self.next.tokens.is_empty() {
            self.run()?;
            std::mem::swap(&mut self.queue, &mut self.next);
        }
        self.drafting = only_decoded.then(|| started.elapsed());
        Ok(())
    }

    /// Shows `visit` the first draft's logits for each row that a pass of one `span` gives.
    pub fn score(
        &mut self,
        model: &mut dyn Device,
        (span, tokens): (Span, &[u32]),
        visit: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let rows = first_row(span)..tokens.len().min(span.position + span.tokens + 1);
        for position in rows {
            self.push(model, (span, 0), (position, tokens[position]), true)?;
            self.device.forward(self.queue.batch())?;
            self.queue.clear();
            visit(rows::logits(&mut *self.device, 0..1)?)?;
        }
        Ok(())
    }

    /// Forgets what a failed pass left.
    pub fn cancel(&mut self) {
        self.device.cancel();
        self.queue.clear();
        self.next.clear();
    }

    /// Queues the row for a position. The outputs of its span start at the model's number `first`.
    fn push(
        &mut self,
        model: &mut dyn Device,
        (span, first): (Span, usize),
        (position, token): (usize, u32),
        is_output: bool,
    ) -> Result<()> {
        // No state comes before the first token.
        let state =
            position.checked_sub(1).map(|before| model.hidden(first + before - span.position));
        let start = self.queue.states.len();
        self.queue.push(
            span.sequence,
            position,
            (token, state.transpose()?.unwrap_or_default()),
            is_output,
        );
        self.queue.states.resize(start + self.width, 0.0);
        if let Some(FinalNorm { weights, epsilon }) = &self.norm {
            self.kernels.rms_norm(&mut self.queue.states[start..], weights, *epsilon);
        }
        self.reach.observe(token);
        Ok(())
    }

    /// Runs the queue. Each output gives a draft, and a row for the next if more are wanted.
    fn run(&mut self) -> Result<()> {
        let Self { device, queue, next, drafts, .. } = self;
        if !queue.tokens.is_empty() {
            device.forward(queue.batch())?;
        }
        let (outputs, len) = (0..queue.batch().outputs(), self.reach.tokens().min(self.head_len));
        let spans = || queue.spans.iter().filter(|span| span.outputs > 0);
        if !outputs.is_empty() {
            device.limit_logits(len);
            let mut add =
                |span: &Span, token: usize| drafts[span.sequence].0.push(token.min(len - 1) as u32);
            if let Some(tokens) = device.argmax(outputs.clone())? {
                spans().zip(tokens).for_each(|(span, &token)| add(span, token as usize));
            } else {
                spans()
                    .zip(device.logits(outputs)?.chunks(len))
                    .for_each(|(span, row)| add(span, argmax(row)));
            }
        }
        for (output, span) in spans().enumerate() {
            let (drafts, wanted) = &drafts[span.sequence];
            if drafts.len() < *wanted {
                let row = (drafts[drafts.len() - 1], device.hidden(output)?);
                next.push(span.sequence, span.position + span.tokens, row, true);
            }
        }
        queue.clear();
        Ok(())
    }
}

/// A span's hidden states serve the positions after its own. Position 0 needs none.
fn first_row(span: Span) -> usize {
    if span.position == 0 { 0 } else { span.position + 1 }
}

fn argmax(logits: &[f32]) -> usize {
    let mut largest = [f32::NEG_INFINITY; 16];
    for run in logits.chunks(16) {
        largest
            .iter_mut()
            .zip(run)
            .for_each(|(best, &logit)| *best = if logit > *best { logit } else { *best });
    }
    let largest = largest.into_iter().fold(f32::NEG_INFINITY, f32::max);
    logits.iter().position(|&logit| logit == largest).unwrap_or(0)
}
