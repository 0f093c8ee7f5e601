//! The thread that owns the engine: it loads the model, fills the slots from the queue, and steps.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::mpsc::Sender;

use super::Server;
use super::failure::{Failure, Result};
use super::memory::Lease;
use crate::generate::{Answer, Engine, Job, Logprobs, MAX_DRAFT_BATCH, StopReason};

/// The events that a request's channel holds.
pub const EVENTS: usize = 2 * EVENTS_PER_STEP;
/// The tokens, the text that was held back, and the end.
const EVENTS_PER_STEP: usize = MAX_DRAFT_BATCH + 2;
/// How often to look at clients that have stopped reading, when nothing else runs.
const STALLED_POLL: Duration = Duration::from_millis(2);

pub struct Order {
    /// `None` only loads or unloads the model.
    pub work: Option<Work>,
    /// How long the model stays loaded after it. By default, for ever.
    pub keep_alive: Option<Duration>,
    pub events: Sender<Event>,
    pub place: Lease,
}

pub struct Work {
    pub prompt: Vec<u32>,
    pub job: Job,
    /// In llguidance's Lark. It is compiled only when it has a slot, to bound the memory.
    pub grammar: Option<String>,
}

pub enum Event {
    Piece { token: Option<u32>, text: String, logprobs: Option<Logprobs> },
    End(Result<Box<Outcome>>),
}

pub struct Outcome {
    pub prompt: Vec<u32>,
    pub answer: Answer,
    pub load_time: Duration,
}

impl Outcome {
    /// The prompt's tokens that were not reused.
    pub fn evaluated(&self) -> usize {
        self.prompt.len() - self.answer.reused_tokens
    }

    /// The token that ends the turn counts, as it does for our peers.
    pub fn generated(&self) -> usize {
        self.answer.tokens.len() + usize::from(self.answer.stop_reason == StopReason::Eos)
    }

    pub fn was_cut_off(&self) -> bool {
        matches!(self.answer.stop_reason, StopReason::Length | StopReason::Context)
    }
}

struct Running {
    order: Order,
    prompt: Vec<u32>,
    load_time: Duration,
}

pub struct Scheduler<L> {
    server: Arc<Server>,
    load: L,
    engine: Option<Engine>,
    queue: VecDeque<Order>,
    slots: Vec<Option<Running>>,
    /// Answers are sent last, so that a client finds the status up to date.
    ended: Vec<(Order, Result<Box<Outcome>>)>,
    expires: Option<Instant>,
}

impl<L: FnMut() -> crate::Result<Engine>> Scheduler<L> {
    pub fn new(server: Arc<Server>, mut load: L) -> crate::Result<Self> {
        let slots = (0..server.plan.workload.sequences).map(|_| None).collect();
        let (engine, queue) = (Some(load()?), VecDeque::new());
        let scheduler = Self { server, load, engine, queue, slots, ended: vec![], expires: None };
        scheduler.publish();
        Ok(scheduler)
    }

    pub fn run(mut self, orders: Receiver<Order>) {
        let mut wait = Duration::ZERO;
        loop {
            match orders.recv_timeout(wait) {
                Ok(order) => self.queue.extend([order].into_iter().chain(orders.try_iter())),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.queue.retain(|order| !order.events.is_closed());
            while self.slots.iter().any(Option::is_none)
                && let Some(order) = self.queue.pop_front()
            {
                self.admit(order);
            }
            self.publish();
            let ran = self.step();
            self.deliver();
            wait = match self.expires {
                _ if ran => Duration::ZERO,
                _ if !self.is_idle() => STALLED_POLL,
                Some(expires) => expires.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
        }
    }

    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.slots.iter().all(Option::is_none)
    }

    fn admit(&mut self, mut order: Order) {
        let (work, began) = (order.work.take(), Instant::now());
        let unloads = work.is_none() && order.keep_alive == Some(Duration::ZERO);
        if self.engine.is_none() && !unloads {
            match (self.load)() {
                Ok(engine) => self.engine = Some(engine),
                Err(error) => return self.ended.push((order, Err(Failure::internal(error)))),
            }
        }
        let load_time = began.elapsed();
        let (Some(engine), Some(Work { prompt, mut job, grammar })) = (&mut self.engine, work)
        else {
            let outcome = Outcome { prompt: vec![], answer: Answer::empty(), load_time };
            return self.ended.push((order, Ok(outcome.into())));
        };
        let constraint = grammar.map(|grammar| self.server.grammars.compile(grammar)).transpose();
        let slot = constraint.and_then(|constraint| {
            job.steering.constraint = constraint;
            engine.start(&prompt, job)
        });
        self.server.release_freed_memory();
        match slot {
            Ok(slot) => self.slots[slot] = Some(Running { order, prompt, load_time }),
            Err(error) => self.ended.push((order, Err(error.into()))),
        }
    }

    /// Runs one batch, for the clients that are there and keep up. Returns false if none do.
    fn step(&mut self) -> bool {
        let Self { engine: Some(engine), slots, .. } = self else { return false };
        for (slot, running) in slots.iter().enumerate() {
            if let Some(Running { order: Order { events, .. }, .. }) = running {
                engine.pause(slot, events.is_closed() || events.capacity() < EVENTS_PER_STEP);
            }
        }
        let ran = engine.step(|slot, piece| {
            let event = Event::Piece {
                token: piece.token,
                text: piece.text.into(),
                logprobs: piece.logprobs,
            };
            match slots[slot].as_ref().map(|running| running.order.events.try_send(event)) {
                Some(Ok(())) => ControlFlow::Continue(()),
                _ => ControlFlow::Break(()),
            }
        });
        let ran = ran.map_err(Failure::internal);
        for (slot, running) in slots.iter_mut().enumerate() {
            let is_over =
                |running: &mut Running| engine.is_over(slot) || running.order.events.is_closed();
            let Some(Running { order, prompt, load_time }) = running.take_if(is_over) else {
                continue;
            };
            // The client has had the text, and may be slow to take the rest.
            let answer = engine.finish(slot).map(|answer| Answer { text: String::new(), ..answer });
            let outcome = ran.clone().and(answer.map_err(Failure::from));
            let outcome = outcome.map(|answer| Outcome { prompt, answer, load_time }.into());
            self.ended.push((order, outcome));
        }
        let ran = ran.unwrap_or(true);
        self.server.status().steps += u64::from(ran);
        ran
    }

    fn deliver(&mut self) {
        for (order, outcome) in &self.ended {
            self.expires = order.keep_alive.and_then(|time| Instant::now().checked_add(time));
            outcome.iter().for_each(|outcome| self.server.status().count(outcome));
        }
        if self.is_idle() && self.expires.take_if(|expires| *expires <= Instant::now()).is_some() {
            self.engine = None;
            crate::sys::release_freed_memory();
        }
        self.publish();
        for (Order { events, place, .. }, outcome) in self.ended.drain(..) {
            drop(place);
            let _ = events.try_send(Event::End(outcome));
        }
    }

    fn publish(&self) {
        let mut status = self.server.status();
        status.loaded = self.engine.is_some();
        status.expires = self.expires.and_then(|expires| {
            SystemTime::now().checked_add(expires.saturating_duration_since(Instant::now()))
        });
        (status.running, status.waiting) = (self.slots.iter().flatten().count(), self.queue.len());
        if let Some(engine) = &self.engine {
            status.experts = engine.cache_stats().unwrap_or_default();
        }
    }
}
