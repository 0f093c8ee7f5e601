//! The thread that owns the engine: it loads the model, fills the slots from the queue, and steps.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::mpsc::Sender;

use super::failure::{Failure, Result};
use super::lark::Source;
use super::memory::Lease;
use super::{STACK_BYTES, Server};
use crate::error::Error;
use crate::generate::{Answer, Engine, Job, Logprobs, MAX_DRAFT_BATCH, StopReason};

/// The events that a request's channel holds.
pub const EVENTS: usize = 2 * EVENTS_PER_STEP;
/// The tokens, the text that was held back, and the end.
const EVENTS_PER_STEP: usize = MAX_DRAFT_BATCH + 2;
/// How often to look at clients that have stopped reading, when nothing else runs.
const STALLED_POLL: Duration = Duration::from_millis(2);
/// How often a broken engine is tried again, since a failing `/health` keeps requests away.
const RETRY: Duration = Duration::from_secs(5);

#[cfg_attr(not(unix), allow(dead_code))]
pub enum Message {
    New(Order),
    /// An order whose slot was kept for it while its grammar was compiled.
    Compiled(Order, Result<()>),
    /// Ends every request with an error.
    Abort,
    Exit,
}

pub struct Order {
    /// `None` only loads or unloads the model.
    work: Option<Work>,
    /// How long the model stays loaded after it. By default, for ever.
    keep_alive: Option<Duration>,
    events: Sender<Event>,
    /// The texts of one request for embeddings share a place.
    place: Arc<Lease>,
}

pub struct Work {
    pub prompt: Vec<u32>,
    pub job: Job,
    /// It is compiled only when it has a slot, to bound the memory.
    pub grammar: Option<Source>,
}

impl Server {
    /// Queues an order, and returns its events. Dropping those stops the work.
    pub fn order(
        &self,
        work: Option<Work>,
        keep_alive: Option<Duration>,
        place: Arc<Lease>,
    ) -> Result<tokio::sync::mpsc::Receiver<Event>> {
        let (events, receiver) = tokio::sync::mpsc::channel(EVENTS);
        let order = Order { work, keep_alive, events, place };
        self.scheduler.send(Message::New(order)).map_err(|_| Failure::closing())?;
        Ok(receiver)
    }

    /// A place in the queue, for a new request.
    pub fn place(&self) -> Result<Arc<Lease>> {
        if self.status().is_closing {
            Err(Failure::closing())
        } else {
            self.places.lease(1).map(Arc::new)
        }
    }

    fn compile(&self, order: &mut Order) -> Result<()> {
        let Some(Work { job, grammar, .. }) = &mut order.work else { return Ok(()) };
        let Some(source) = grammar.take().filter(|_| !order.events.is_closed()) else {
            return Ok(());
        };
        let compiled = self.grammars.compile(source);
        self.release_freed_memory();
        job.steering.constraints.insert(0, compiled?);
        Ok(())
    }
}

pub enum Event {
    Piece { token: Option<u32>, text: String, logprobs: Option<Logprobs> },
    End(Result<Box<Outcome>>),
}

pub struct Outcome {
    pub prompt: Vec<u32>,
    pub answer: Answer,
    pub load_time: Duration,
    /// Only the reply's parser can tell these, so the scheduler leaves it 0.
    pub reasoning_tokens: usize,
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

    /// For the log.
    pub fn summary(&self) -> String {
        let Answer { reused_tokens, prefill_time, decode_time, stop_reason, .. } = &self.answer;
        format!(
            "prompt={} cached={reused_tokens} generated={} prefill={:.3}s decode={:.3}s end={}",
            self.prompt.len(),
            self.generated(),
            prefill_time.as_secs_f64(),
            decode_time.as_secs_f64(),
            format!("{stop_reason:?}").to_lowercase(),
        )
    }

    pub fn was_cut_off(&self) -> bool {
        matches!(self.answer.stop_reason, StopReason::Length | StopReason::Context)
    }
}

struct Running {
    order: Order,
    prompt: Vec<u32>,
    load_time: Duration,
    has_first_token: bool,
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
    /// The way to the thread that compiles grammars, if the budget has room for one.
    compiler: Option<mpsc::Sender<Order>>,
    /// The orders that are with that thread. Each has a slot kept for it.
    compiling: usize,
    /// When to try the engine again, if it is broken.
    retry: Option<Instant>,
}

fn start_compiler(server: Arc<Server>) -> crate::Result<mpsc::Sender<Order>> {
    let (sender, orders) = mpsc::channel();
    let work = move || {
        for mut order in orders {
            let outcome = server.compile(&mut order);
            let _ = server.scheduler.send(Message::Compiled(order, outcome));
        }
    };
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map_err(Error::thread)?;
    Ok(sender)
}

impl<L: FnMut() -> crate::Result<Engine>> Scheduler<L> {
    pub fn new(server: Arc<Server>, mut load: L) -> crate::Result<Self> {
        let slots = (0..server.plan.workload.sequences).map(|_| None).collect();
        let has_room = server.limits.grammar_scale != Some(0);
        let scheduler = Self {
            engine: Some(load()?),
            compiler: has_room.then(|| start_compiler(server.clone())).transpose()?,
            server,
            load,
            queue: VecDeque::new(),
            slots,
            ended: vec![],
            expires: None,
            compiling: 0,
            retry: None,
        };
        scheduler.publish();
        Ok(scheduler)
    }

    pub fn run(mut self, inbox: Receiver<Message>) {
        let mut wait = Duration::ZERO;
        loop {
            let first = match inbox.recv_timeout(wait) {
                Ok(message) => Some(message),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            for message in first.into_iter().chain(inbox.try_iter()) {
                match message {
                    Message::New(order) => self.queue.push_back(order),
                    Message::Compiled(order, outcome) => {
                        self.compiling -= 1;
                        self.admit(order, outcome);
                    }
                    Message::Abort => self.fail_all(&Failure::closing()),
                    Message::Exit => return,
                }
            }
            self.fill_slots();
            self.publish();
            let ran = self.step();
            if self.is_idle() && self.retry.is_some_and(|retry| retry <= Instant::now()) {
                self.try_engine();
            }
            self.deliver();
            wait = match self.expires.into_iter().chain(self.retry).min() {
                _ if ran => Duration::ZERO,
                _ if !self.is_idle() => STALLED_POLL,
                Some(next) => next.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
        }
    }

    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.running() == 0
    }

    fn running(&self) -> usize {
        self.compiling + self.slots.iter().flatten().count()
    }

    fn fill_slots(&mut self) {
        self.queue.retain(|order| !order.events.is_closed());
        while self.running() < self.slots.len()
            && let Some(mut order) = self.queue.pop_front()
        {
            let has_grammar = order.work.as_ref().is_some_and(|work| work.grammar.is_some());
            if let Some(compiler) = self.compiler.as_ref().filter(|_| has_grammar) {
                self.compiling += usize::from(compiler.send(order).is_ok());
            } else {
                let compiled = self.server.compile(&mut order);
                self.admit(order, compiled);
            }
        }
    }

    fn admit(&mut self, mut order: Order, compiled: Result<()>) {
        let (work, began) = (order.work.take(), Instant::now());
        let unloads = work.is_none() && order.keep_alive == Some(Duration::ZERO);
        if let Err(failure) =
            compiled.and_then(|()| if unloads { Ok(()) } else { self.ensure_loaded() })
        {
            return self.ended.push((order, Err(failure)));
        }
        let load_time = began.elapsed();
        let (Some(engine), Some(Work { prompt, job, .. })) = (&mut self.engine, work) else {
            let outcome =
                Outcome { prompt: vec![], answer: Answer::empty(), load_time, reasoning_tokens: 0 };
            return self.ended.push((order, Ok(outcome.into())));
        };
        let slot = engine.start(&prompt, job);
        self.server.release_freed_memory();
        match slot {
            Ok(slot) => {
                self.slots[slot] =
                    Some(Running { order, prompt, load_time, has_first_token: false })
            }
            Err(error) => self.ended.push((order, Err(error.into()))),
        }
    }

    fn ensure_loaded(&mut self) -> Result<()> {
        if self.engine.is_none() {
            self.retry = Some(Instant::now() + RETRY);
            self.engine = Some((self.load)().map_err(Failure::internal)?);
            self.retry = None;
        }
        self.server.files.check_contents().map_err(Failure::internal)
    }

    /// Runs one token, to tell an engine that is broken from a request that was unlucky. No
    /// request may hold a slot.
    fn try_engine(&mut self) {
        let is_loaded = self.ensure_loaded().is_ok();
        let engine = self.engine.as_mut().filter(|_| is_loaded);
        let works = engine.is_some_and(|engine| engine.score(&[0], 0, |_| Ok(())).is_ok());
        self.retry = (!works).then(|| Instant::now() + RETRY);
    }

    fn fail_all(&mut self, failure: &Failure) {
        self.ended.extend(self.queue.drain(..).map(|order| (order, Err(failure.clone()))));
        self.fail_running(failure);
    }

    fn fail_running(&mut self, failure: &Failure) {
        for (slot, running) in self.slots.iter_mut().enumerate() {
            if let (Some(Running { order, .. }), Some(engine)) = (running.take(), &mut self.engine)
            {
                let _ = engine.finish(slot);
                self.ended.push((order, Err(failure.clone())));
            }
        }
    }

    /// Runs one batch, for the clients that are there and keep up. Returns false if none do.
    fn step(&mut self) -> bool {
        let Self { engine: Some(engine), slots, .. } = self else { return false };
        if slots.iter().all(Option::is_none) {
            return false;
        }
        for (slot, running) in slots.iter().enumerate() {
            if let Some(Running { order: Order { events, .. }, .. }) = running {
                engine.pause(slot, events.is_closed() || events.capacity() < EVENTS_PER_STEP);
            }
        }
        let (began, mut decoded) = (Instant::now(), 0);
        let ran = engine.step(|slot, piece| {
            if let Some(running) = slots[slot].as_mut().filter(|_| piece.token.is_some()) {
                decoded += usize::from(std::mem::replace(&mut running.has_first_token, true));
            }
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
        // This comes after the pass, so that no answer ends well on weights that changed under it.
        let ran = match ran.and_then(|ran| self.server.files.check_contents().map(|()| ran)) {
            Ok(ran) => ran,
            Err(error) => {
                self.fail_running(&Failure::internal(error));
                self.try_engine();
                return true;
            }
        };
        self.retry = self.retry.filter(|_| !ran);
        for (slot, running) in slots.iter_mut().enumerate() {
            let is_over =
                |running: &mut Running| engine.is_over(slot) || running.order.events.is_closed();
            let Some(Running { order, prompt, load_time, .. }) = running.take_if(is_over) else {
                continue;
            };
            // The client has had the text, and may be slow to take the rest.
            let answer = engine.finish(slot).map(|answer| Answer { text: String::new(), ..answer });
            let outcome = answer
                .map(|answer| Outcome { prompt, answer, load_time, reasoning_tokens: 0 }.into());
            self.ended.push((order, outcome.map_err(Failure::from)));
        }
        let mut status = self.server.status();
        status.steps += u64::from(ran);
        if decoded > 0 {
            status.decoded += decoded;
            status.decoding_time += began.elapsed();
        }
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
        (status.running, status.waiting) = (self.running(), self.queue.len());
        status.is_broken = self.retry.is_some();
        if let Some(engine) = &self.engine {
            let traffic = engine.device.traffic();
            (status.experts, status.expert_map) = (traffic.experts, traffic.expert_map);
        }
    }
}
