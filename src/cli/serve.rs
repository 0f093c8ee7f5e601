//! `serve`: the server's flags, and those of llama-server that it also takes.

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};

use super::answer::SamplingFlags;
use super::load::{self, Drafting, Load, count};
use super::output::{note, warn};
use super::overlay::{Overlay, TemplateFlags};
use crate::error::{Error, Result};
use crate::serve::{self, Planned, Settings};
use crate::size::Size;

#[derive(Args)]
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
    /// The longest request [default: 8M; under a budget, 128K plus 16 bytes a token of --ctx]
    #[arg(long, value_name = "SIZE", value_parser = body_size)]
    max_body: Option<usize>,
    /// How long a client may take to send a request, or go without reading
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = count(1 << 24))]
    timeout: usize,
    /// Let web pages from here call the server, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// A name for the server besides localhost, such as a proxy's; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// What the model is listed as [default: its file's name]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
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
    next_help_heading = "For llama-server's command lines (also -m, -np, --ctx-size, --batch-size)"
)]
struct LlamaFlags {
    /// Or -ngl. 0 is --device cpu, and any other number does nothing
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    n_gpu_layers: Option<i32>,
    /// Or -ub. A limit on --batch
    #[arg(long, value_name = "N", value_parser = count(1 << 24))]
    ubatch_size: Option<usize>,
    /// Or -ctk
    #[arg(long, value_name = "TYPE", value_parser = ["f16"])]
    cache_type_k: Option<String>,
    /// Or -ctv
    #[arg(long, value_name = "TYPE", value_parser = ["f16"])]
    cache_type_v: Option<String>,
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

fn body_size(text: &str) -> Result<usize, String> {
    let Size(bytes) = text.parse()?;
    let fits = (1 << 10..=1 << 30).contains(&bytes);
    fits.then_some(bytes as usize).ok_or("expected from 1K to 1G".into())
}

/// Rewrites llama-server's spellings in a call of `serve`. clap would take `-ctk` for `-c tk`.
pub fn respell(words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_none_or(|command| command != "serve") {
        return words;
    }
    let ours = |word: OsString| {
        Some(match word.to_str() {
            Some("-m" | "--model") => return None,
            Some("-ngl") => "--n-gpu-layers".into(),
            Some("-ub") => "--ubatch-size".into(),
            Some("-ctk") => "--cache-type-k".into(),
            Some("-ctv") => "--cache-type-v".into(),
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
        if self.llama.n_gpu_layers == Some(0) {
            self.load.settings.device = "cpu".into();
        }
        let mut options = self.load.options()?;
        options.draft = self.drafting.is_on();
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
            max_body: self.max_body,
            timeout: Duration::from_secs(self.timeout as u64),
            api_key: self.api_key,
            origins: self.allow_origin,
            hosts: self.allow_host,
            modelfile: overlay.modelfile.clone(),
        };
        let path = self
            .load
            .resolve(|spec| load::check_fits(spec, &settings.add_share(spec, options.clone())))?;
        let plan = |spec: &_, options: &_| load::plan(spec, options, None);
        let mut planned = Planned::new(&path, overlay.header(&path)?, options, &settings, plan)?;
        overlay.warn(&planned.spec, false);
        planned.spec.sampling = self.sampling.over(&overlay.modelfile, &planned.spec.sampling);
        serve::serve(listener, &path, planned, settings, |address, body| {
            if !address.ip().is_loopback() && !has_key {
                warn("anyone who can reach this address can use the model: see --api-key");
            }
            note(&format!(
                "listening on http://{address} for requests of up to {}",
                Size(body as u64)
            ));
        })
    }
}

/// The last part of a path or a reference, without `.gguf`.
fn name(model: &OsString) -> String {
    let last = Path::new(model).file_name().unwrap_or(model).to_string_lossy();
    last.trim_start_matches("ollama:").trim_end_matches(".gguf").into()
}
