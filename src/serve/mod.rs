//! The HTTP server: llama-server's, OpenAI's and Ollama's routes, over one engine.
//!
//! One thread does all the networking. A second parses, renders and tokenizes, one request at a
//! time. A third, the scheduler's, owns the model.

mod about;
mod ask;
mod chat;
mod connection;
mod failure;
mod fields;
mod grammar;
mod guard;
mod lark;
mod llama;
mod memory;
mod metrics;
mod notation;
mod ollama;
mod openai;
mod reply;
mod routes;
mod scheduler;
mod schema_size;
mod shape;

use std::hash::{BuildHasher, RandomState};
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use self::about::About;
use self::grammar::Grammars;
use self::guard::Guard;
use self::memory::{Limits, Pool};
use self::metrics::Status;
use self::scheduler::{Order, Scheduler};
use crate::error::{Error, Result, fail};
use crate::generate::{Engine, ModelSpec, Options, Plan, Sampling, Sharing, Vocabulary};
use crate::gguf::Gguf;
use crate::hub::Modelfile;
use crate::sys;

/// Enough for the deepest schema. Only the pages in use are resident.
const STACK_BYTES: usize = 64 << 20;

pub struct Settings {
    /// What the model is listed as.
    pub name: String,
    pub parallel: usize,
    /// The requests that may wait for a slot.
    pub queue: usize,
    pub max_body: Option<usize>,
    /// How long a client may take to send a request, or go without reading.
    pub timeout: Duration,
    pub api_key: Option<String>,
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
    pub modelfile: Modelfile,
}

impl Settings {
    /// `options`, with the server's own share of the memory.
    pub fn add_share(&self, spec: &ModelSpec, options: Options) -> Options {
        let limits = Limits::new(self, options.context_for(&spec.model), true);
        let bytes = limits.plan_bytes(self.parallel, &spec.vocabulary);
        Options { sharing: Sharing::server(self.parallel, bytes), ..options }
    }
}

/// A model that is planned for serving, and not yet loaded.
pub struct Planned {
    pub spec: ModelSpec,
    pub plan: Plan,
    about: About,
}

impl Planned {
    /// `plan` gets the options with the server's share added.
    pub fn new(
        path: &Path,
        gguf: Gguf,
        options: Options,
        settings: &Settings,
        plan: impl FnOnce(&ModelSpec, &Options) -> Result<Plan>,
    ) -> Result<Self> {
        let about = About::new(settings.name.clone(), path, &gguf)?;
        let spec = ModelSpec::new(gguf)?;
        let options = settings.add_share(&spec, options);
        Ok(Self { plan: plan(&spec, &options)?, spec, about })
    }
}

/// What all the threads share.
struct Server {
    about: About,
    plan: Plan,
    vocabulary: Arc<Vocabulary>,
    defaults: Sampling,
    /// Its sampling is already in `defaults`.
    modelfile: Modelfile,
    grammars: Grammars,
    guard: Guard,
    limits: Limits,
    timeout: Duration,
    memory: Pool,
    /// In a slot or in the queue.
    places: Pool,
    orders: mpsc::Sender<Order>,
    status: Mutex<Status>,
}

impl Server {
    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each thread's allocator would otherwise keep the most that it ever held.
    fn release_freed_memory(&self) {
        if self.limits.frugal {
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

/// Loads the model, tells `on_ready` the address and the body limit, and serves for ever.
pub fn serve(
    listener: TcpListener,
    path: &Path,
    Planned { spec, plan, about }: Planned,
    settings: Settings,
    on_ready: impl FnOnce(SocketAddr, usize) + Send,
) -> Result<()> {
    let network = |cause| Error::Io { action: "listen".into(), cause };
    let address = listener.local_addr().map_err(network)?;
    let limits = Limits::new(&settings, plan.workload.context, plan.budget.is_some());
    let ModelSpec { model, catalog, mut vocabulary, sampling, .. } = spec;
    vocabulary.room = plan.room();
    vocabulary.room.iter_mut().for_each(|room| room.bytes += limits.text_bytes() as u64);
    let (vocabulary, (orders, inbox)) = (Arc::new(vocabulary), mpsc::channel());
    let Settings { api_key, origins, hosts, modelfile, .. } = settings;
    let checks_host = address.ip().is_loopback() || !hosts.is_empty();
    let server = Arc::new(Server {
        about,
        plan,
        grammars: Grammars::new(vocabulary.clone(), limits.frugal),
        vocabulary,
        defaults: sampling,
        modelfile,
        guard: Guard { api_key, origins, hosts: checks_host.then_some(hosts) },
        limits,
        timeout: settings.timeout,
        memory: Pool::new(limits.leased_bytes(), "the memory for requests is full"),
        places: Pool::new(settings.parallel + settings.queue, "the queue is full"),
        orders,
        status: Mutex::default(),
    });

    let load = || {
        // The header was read once, and would not describe another file.
        if about::modified(path)? != server.about.modified {
            fail!(InvalidModel, "the model's file has changed: restart the server");
        }
        Engine::load_shared(
            &model.program,
            &catalog,
            server.vocabulary.clone(),
            server.plan.clone(),
        )
    };
    let work = || {
        let scheduler = Scheduler::new(server.clone(), load)?;
        listen(listener, server.clone()).map_err(network)?;
        on_ready(address, limits.body);
        scheduler.run(inbox);
        Ok(())
    };
    thread::scope(|scope| {
        let worker = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        worker
            .map_err(Error::thread)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Starts the thread that does the networking.
fn listen(listener: TcpListener, server: Arc<Server>) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    thread::Builder::new().spawn(move || runtime.block_on(connection::accept(listener, server)))?;
    Ok(())
}
