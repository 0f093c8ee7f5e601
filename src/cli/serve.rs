//! `serve`: the server's flags, and those of llama-server that it also takes.

use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use serde_json::{Map, Value};

use super::answer::{SamplingFlags, Think};
use super::load::{self, Drafting, Load, count};
use super::output::{note, warn};
use super::overlay::{Overlay, TemplateFlags};
use crate::error::{Error, Result};
use crate::serve::{self, Defaults, Planned, Settings};
use crate::size::Size;
use crate::text::Thinking;

/// The longest context that `serve` takes unasked, and with `--ctx 0`.
const USUAL_CONTEXT: usize = 32 << 10;
const LONGEST_CONTEXT: usize = 1 << 20;
const CONTEXT_HELP: &str = "The most tokens of prompt and answer in each slot; 0 lifts the default's \
    limit [default: what the model and the spare memory allow, up to 32768]";

#[derive(Args)]
#[command(mut_arg("ctx", |ctx| {
    ctx.help(CONTEXT_HELP).value_parser(RangedU64ValueParser::<usize>::new().range(0..=1 << 24))
}))]
pub struct Serve {
    #[command(flatten)]
    load: Load,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// What clients must send as a bearer token
    #[arg(long, env = "NIBMUL_API_KEY", hide_env_values = true, value_name = "KEY")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// The requests that decode together, each with a context of its own
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(64))]
    parallel: usize,
    /// The requests that may wait; any more get a 503
    #[arg(long, value_name = "N", default_value_t = 32)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(0..=4096))]
    queue: usize,
    /// The longest request [default: 8M, or less under a tight budget]
    #[arg(long, value_name = "SIZE", value_parser = body_size)]
    max_body: Option<usize>,
    /// How long a client may take to send a request, or go without reading; also how long SIGTERM waits
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = count(1 << 24))]
    timeout: usize,
    /// Let web pages from here call the server, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// A name for the server besides localhost, such as a proxy's; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// What the model is listed as [default: its file's name]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// The longest answer, unless a request says; -1 is no limit [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<i64>,
    /// Whether a reasoning model thinks first, or how hard, unless a request says [default: as its template says]
    #[arg(long)]
    think: Option<Think>,
    /// The most tokens of reasoning, unless a request says; -1 is no limit
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    reasoning_budget: Option<i64>,
    /// Variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    chat_template_kwargs: Option<Map<String, Value>>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    drafting: Drafting,
    #[command(flatten)]
    llama: LlamaFlags,
}

#[derive(Args)]
#[command(
    next_help_heading = "For llama-server's command lines (also -m, -np, --ctx-size, --batch-size, --n-predict)"
)]
struct LlamaFlags {
    /// The same as --think
    #[arg(long, value_parser = ["on", "off", "auto"], conflicts_with = "think")]
    reasoning: Option<String>,
    /// none leaves the reasoning in the content, unless a request says
    #[arg(long, value_name = "FORMAT", value_parser = ["none", "auto", "deepseek"])]
    reasoning_format: Option<String>,
    /// Or -fa. Does nothing: attention is always flash attention
    #[arg(long, num_args = 0..=1, value_name = "WHEN", value_parser = ["on", "off", "auto", "1", "0"])]
    flash_attn: Option<Option<String>>,
    /// Or -tb. Does nothing: --threads also run the prompt
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    threads_batch: Option<i32>,
    /// Does nothing: a prompt's beginning is always reused, and nothing else is
    #[arg(long, value_name = "N")]
    cache_reuse: Option<u32>,
    /// Or -cb. Does nothing: requests always share batches
    #[arg(long)]
    cont_batching: bool,
    /// Does nothing: the routes for embeddings are always there
    #[arg(long, alias = "embedding")]
    embeddings: bool,
    /// Do not give browsers the page at /
    #[arg(long)]
    no_webui: bool,
    /// Does nothing: the context is never shifted
    #[arg(long)]
    no_context_shift: bool,
    /// Or -ub. A limit on --batch
    #[arg(long, value_name = "N", value_parser = count(1 << 24))]
    ubatch_size: Option<usize>,
    /// Does nothing: /metrics is always there
    #[arg(long)]
    metrics: bool,
    /// Does nothing: the chat template is always used
    #[arg(long)]
    jinja: bool,
    /// Does nothing: only --memory keeps the model from being mapped
    #[arg(long)]
    no_mmap: bool,
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

fn body_size(text: &str) -> Result<usize, String> {
    let Size(bytes) = text.parse()?;
    let fits = (1 << 10..=1 << 30).contains(&bytes);
    fits.then_some(bytes as usize).ok_or("expected from 1K to 1G".into())
}

/// Rewrites llama-server's spellings in a call of `serve`. clap would take `-cb` for `-c b`.
pub fn respell(words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_none_or(|command| command != "serve") {
        return words;
    }
    let ours = |word: OsString| {
        Some(match word.to_str() {
            Some("-m" | "--model") => return None,
            Some("-fa") => "--flash-attn".into(),
            Some("-tb") => "--threads-batch".into(),
            Some("-cb") => "--cont-batching".into(),
            Some("--n-predict" | "--predict") => "--max-tokens".into(),
            Some("-ub") => "--ubatch-size".into(),
            Some("-np") => "--parallel".into(),
            Some("--ctx-size") => "--ctx".into(),
            Some("--batch-size") => "--batch".into(),
            _ => word,
        })
    };
    words.into_iter().filter_map(ours).collect()
}

impl Serve {
    pub fn execute(mut self) -> Result<()> {
        let is_unlimited = self.load.settings.ctx.take_if(|&mut context| context == 0).is_some();
        let mut options = self.load.options()?;
        self.drafting.apply(&mut options);
        options.batch = options.batch.into_iter().chain(self.llama.ubatch_size).min();
        // Before any download, which would be a long way to come for a port that is taken.
        let listener = TcpListener::bind((&*self.host, self.port)).map_err(|cause| Error::Io {
            action: format!("listen on --host {} --port {}", self.host, self.port),
            cause,
        })?;

        let overlay = Overlay::new(&self.load, &self.template, &mut options)?;
        let has_key = self.api_key.is_some();
        let settings = Settings {
            name: self.alias.unwrap_or_else(|| name(&self.load.name.model)),
            parallel: self.parallel,
            queue: self.queue,
            most_context: if is_unlimited { LONGEST_CONTEXT } else { USUAL_CONTEXT },
            max_body: self.max_body,
            timeout: Duration::from_secs(self.timeout as u64),
            api_key: self.api_key,
            origins: self.allow_origin,
            hosts: self.allow_host,
            modelfile: overlay.modelfile.clone(),
            has_page: !self.llama.no_webui,
        };
        let path = self
            .load
            .resolve(|spec| load::check_fits(spec, &settings.add_share(spec, &options, 0)))?;
        let plan = |spec: &_, options: &_| load::plan(spec, options, None);
        let planned = Planned::new(&path, overlay.header(&path)?, options, &settings, plan)?;
        let (spec, modelfile) = (&planned.spec, &overlay.modelfile);
        overlay.warn(spec, false);
        let limit = |count: i64| count.try_into().ok();
        let defaults = Defaults {
            sampling: self.sampling.over(modelfile, &spec.sampling),
            penalties: self.sampling.penalties(modelfile, &spec.penalties)?,
            max_tokens: self.max_tokens.map_or(modelfile.parameters.max_tokens(), limit),
            thinking: match self.llama.reasoning.as_deref() {
                Some("on") => Some(Thinking::On),
                Some("off") => Some(Thinking::Off),
                _ => self.think.map(Thinking::from),
            },
            reasoning_budget: self.reasoning_budget.and_then(limit),
            inline_reasoning: self.llama.reasoning_format.is_some_and(|format| format == "none"),
            variables: self.chat_template_kwargs.unwrap_or_default(),
        };
        let context = planned.plan.workload.context;
        let on_ready = |address: SocketAddr, body| {
            if !address.ip().is_loopback() && !has_key {
                warn("anyone who can reach this address can use the model: see --api-key");
            }
            let body = Size(body as u64);
            note(&format!(
                "listening on http://{address} for requests of up to {body} and {context} tokens"
            ));
        };
        serve::serve(listener, planned, (settings, defaults), on_ready, note)
    }
}

/// The last part of a path or a reference, without `.gguf`.
fn name(model: &OsString) -> String {
    let last = Path::new(model).file_name().unwrap_or(model).to_string_lossy();
    last.trim_start_matches("ollama:").trim_end_matches(".gguf").into()
}
