//! The HTTP server: llama-server's, OpenAI's, Anthropic's and Ollama's routes, over one engine.
//!
//! One thread does all the networking. A second parses, renders and tokenizes, one request at a
//! time. A third compiles grammars, and the scheduler's owns the model.

mod about;
mod anthropic;
mod ask;
mod blocks;
mod chat;
mod connection;
mod embeddings;
mod failure;
mod fields;
mod grammar;
mod guard;
mod infill;
mod lark;
mod llama;
mod log;
mod lone_schema;
mod loose_schema;
mod memory;
mod message;
mod metrics;
mod model_files;
mod notation;
mod ollama;
mod openai;
mod page;
mod planned;
mod reasoning_limit;
mod reply;
mod responses;
mod routes;
mod scheduler;
mod schema_size;
mod shape;
mod stream;

use std::hash::{BuildHasher, RandomState};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use serde_json::{Map, Value};

use self::about::About;
use self::embeddings::Recipe;
use self::failure::Failure;
use self::grammar::Grammars;
use self::guard::Guard;
use self::log::Log;
pub use self::lone_schema::LoneSchema;
use self::memory::{Limits, Pool};
use self::metrics::Status;
use self::model_files::ModelFiles;
pub use self::planned::Planned;
use self::scheduler::{Message, Scheduler};
use crate::error::{Error, Result};
use crate::generate::{Engine, ModelSpec, Penalties, Plan, Sampling, Vocabulary};
use crate::hub::Modelfile;
use crate::sys;
use crate::text::Thinking;

/// Enough for the deepest schema. Only the pages in use are resident.
const STACK_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Settings {
    /// What the model is listed as.
    pub name: String,
    pub parallel: usize,
    /// The requests that may wait for a slot.
    pub queue: usize,
    /// Where no context is given, it grows up to this with the memory to spare.
    pub most_context: usize,
    pub max_body: Option<usize>,
    /// How long a client may take to send a request, or go without reading.
    pub timeout: Duration,
    pub api_key: Option<String>,
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    pub modelfile: Modelfile,
    /// Whether a browser gets the page at `/`.
    pub has_page: bool,
}

/// What holds for a request that does not say.
pub struct Defaults {
    pub sampling: Sampling,
    pub penalties: Penalties,
    pub max_tokens: Option<usize>,
    pub thinking: Option<Thinking>,
    /// The most tokens of reasoning.
    pub reasoning_budget: Option<usize>,
    /// Whether the reasoning stays in the content.
    pub inline_reasoning: bool,
    /// For the chat template.
    pub variables: Map<String, Value>,
}

/// What all the threads share.
struct Server {
    about: About,
    files: ModelFiles,
    plan: Plan,
    /// How many experts each layer has, of those that have any.
    experts: Vec<usize>,
    has_page: bool,
    vocabulary: Arc<Vocabulary>,
    defaults: Defaults,
    /// Only its turns and its stop strings are not in `defaults`.
    modelfile: Modelfile,
    embeddings: Result<Recipe, Failure>,
    grammars: Grammars,
    guard: Guard,
    limits: Limits,
    timeout: Duration,
    memory: Pool,
    /// In a slot or in the queue.
    places: Pool,
    scheduler: mpsc::Sender<Message>,
    status: Mutex<Status>,
    log: Log,
}

impl Server {
    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each thread's allocator would otherwise keep the most that it ever held.
    fn release_freed_memory(&self) {
        if self.plan.budget.is_some() {
            sys::release_freed_memory();
        }
    }
}

fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(0))
}

/// The id that the model gave a call, or else a new one.
fn call_id(written: Option<String>) -> String {
    written.unwrap_or_else(|| format!("call_{}", random_id()))
}

/// Loads the model, tells `on_ready` the address and the body limit, and serves until SIGTERM.
/// `write_log` gets one line for each request.
pub fn serve(
    listener: TcpListener,
    Planned { spec, plan, about, files, embeddings, limits }: Planned,
    (settings, defaults): (Settings, Defaults),
    on_ready: impl FnOnce(SocketAddr, usize) + Send,
    write_log: fn(&str),
) -> Result<()> {
    let network = |cause| Error::Io { action: "listen".into(), cause };
    let address = listener.local_addr().map_err(network)?;
    let ModelSpec { model, catalog, mut vocabulary, .. } = spec;
    vocabulary.room = plan.room();
    vocabulary.room.iter_mut().for_each(|room| room.bytes += limits.text_bytes as u64);
    // This renders some conversations, which must not happen later on the networking thread.
    vocabulary.call_format();
    let (vocabulary, (scheduler, inbox)) = (Arc::new(vocabulary), mpsc::channel());
    let Settings { api_key, origins, hosts, modelfile, .. } = settings;
    let checks_host = address.ip().is_loopback() || !hosts.is_empty();
    let memory = Pool::new(limits.leased_bytes, "the memory for requests is full");
    let server = Arc::new(Server {
        about,
        files,
        plan,
        experts: catalog.experts.iter().map(|layer| layer.count).collect(),
        has_page: settings.has_page,
        grammars: Grammars::new(vocabulary.clone(), limits.grammar_scale, memory.clone()),
        vocabulary,
        defaults,
        modelfile,
        embeddings,
        guard: Guard { api_key, origins, hosts: checks_host.then_some(hosts) },
        limits,
        timeout: settings.timeout,
        memory,
        places: Pool::new(settings.parallel + settings.queue, "the queue is full"),
        scheduler,
        status: Mutex::default(),
        log: Log::start(write_log)?,
    });

    let load = || {
        server.files.check_paths()?;
        let (vocabulary, plan) = (server.vocabulary.clone(), server.plan.clone());
        Engine::load_shared(&model.program, &catalog, vocabulary, plan)
    };
    on_deep_stack(|| {
        let scheduler = Scheduler::new(server.clone(), load)?;
        connection::listen(listener, server.clone()).map_err(network)?;
        on_ready(address, limits.body);
        scheduler.run(inbox);
        server.log.flush();
        Ok(())
    })
}

/// Runs `work` on a thread whose stack has room for any grammar.
pub fn on_deep_stack(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        worker
            .map_err(Error::thread)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
