//! The routes that describe the model.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};
use hyper::StatusCode;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::failure::{Failure, Result};
use super::fields::Fields;
use super::model_files::ModelFiles;
use super::reply::Handled;
use super::{Server, llama};
use crate::error::Error;
use crate::generate::Request;
use crate::gguf::{self, Gguf};

pub const BUILD: &str = concat!("nibmul-", env!("CARGO_PKG_VERSION"));
/// The release of Ollama whose protocol we speak. Clients turn features on by it.
pub const OLLAMA_VERSION: &str = "0.14.0";
/// How much of the metadata is kept for `/api/show`.
const METADATA_BYTES: usize = 64 << 10;

pub struct About {
    pub name: String,
    path: String,
    modified: SystemTime,
    bytes: u64,
    /// Of the tensors' names, types and sizes and the file's date. Hashing the weights takes too long.
    digest: String,
    details: Value,
    metadata: Map<String, Value>,
}

impl About {
    pub fn new(name: String, path: &Path, gguf: &Gguf) -> crate::Result<Self> {
        let modified = path.metadata().and_then(|file| file.modified());
        let modified = modified.map_err(Error::io("read", path))?;
        let (mut by_type, mut parameters) = (BTreeMap::<_, u64>::new(), 0);
        let mut digest = Sha256::new_with_prefix(timestamp(modified));
        for tensor in &gguf.tensors {
            *by_type.entry(tensor.kind).or_default() += tensor.bytes;
            parameters += tensor.shape.iter().product::<u64>();
            digest.update(format!("{} {} {}", tensor.name, tensor.kind, tensor.bytes));
        }
        let family = gguf.metadata.get::<&str>("general.architecture")?;
        let size = match parameters as f64 {
            count @ 1e9.. => format!("{:.1}B", count / 1e9),
            count => format!("{:.1}M", count / 1e6),
        };
        let commonest =
            by_type.iter().max_by_key(|(_, bytes)| **bytes).map(|(kind, _)| kind.to_string());
        let mut metadata = short_metadata(&gguf.metadata);
        metadata.insert("general.parameter_count".into(), parameters.into());
        Ok(Self {
            name,
            path: path.to_string_lossy().into(),
            modified,
            bytes: by_type.values().sum(),
            digest: format!("{:x}", digest.finalize()),
            details: json!({
                "parent_model": "",
                "format": "gguf",
                "family": family,
                "families": [family],
                "parameter_size": size,
                "quantization_level": commonest,
            }),
            metadata,
        })
    }

    /// Ollama's names end in a tag.
    pub fn tagged_name(&self) -> String {
        if self.name.contains(':') { self.name.clone() } else { format!("{}:latest", self.name) }
    }

    /// What `/api/tags` and `/api/ps` both say.
    fn listing(&self) -> Value {
        let name = self.tagged_name();
        json!({"name": name, "model": name, "size": self.bytes, "digest": self.digest, "details": self.details})
    }
}

/// Arrays are left empty, as Ollama leaves the long ones.
fn short_metadata(metadata: &gguf::Metadata) -> Map<String, Value> {
    let (mut kept, mut room) = (Map::new(), METADATA_BYTES);
    for (key, value) in metadata.iter().filter(|(key, _)| !key.contains("chat_template")) {
        let text_len = if let gguf::Value::String(text) = value { text.len() } else { 0 };
        let Some(left) = room.checked_sub(key.len() + text_len + 256) else { continue };
        let value = match value {
            gguf::Value::String(text) => json!(text),
            gguf::Value::Number(number) => match (number.integer(), number.float()) {
                (Some(integer), _) => json!(integer),
                (None, Some(float)) => json!(float),
                (None, None) => json!(metadata.get::<bool>(key).ok()),
            },
            _ => json!([]),
        };
        kept.insert(key.into(), value);
        room = left;
    }
    kept
}

pub fn timestamp(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).to_rfc3339_opts(SecondsFormat::Micros, true)
}

/// Fails while no request could succeed.
pub fn health(server: &Server) -> Result<Value> {
    let status = server.status().clone();
    let files = if status.loaded { ModelFiles::check_contents } else { ModelFiles::check_paths };
    let cause = match files(&server.files) {
        _ if status.is_closing => return Err(Failure::closing()),
        Err(error) => error.to_string(),
        // This route needs no key, so the cause stays in the log.
        Ok(()) if status.is_broken => "the model cannot run: see the server's log".into(),
        Ok(()) => return Ok(json!({"status": "ok"})),
    };
    Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, cause))
}

pub fn props(server: &Server) -> Value {
    let request = Request {
        sampling: server.defaults.sampling.clone(),
        max_tokens: server.defaults.max_tokens,
        stop: server.modelfile.parameters.stop(),
        ignore_eos: false,
    };
    let [bos, eos] = server.vocabulary.tokenizer.bos_and_eos_text();
    let source = server.vocabulary.template_source();
    let tools = server.vocabulary.call_format().is_some();
    json!({
        "default_generation_settings": {
            "params": llama::settings(&request, &server.defaults.penalties),
            "n_ctx": server.plan.workload.context,
        },
        "total_slots": server.plan.workload.sequences,
        "model_alias": server.about.name,
        "model_path": server.about.path,
        "modalities": {"vision": false, "audio": false},
        "chat_template": source,
        "chat_template_caps": {"supports_tools": tools, "supports_tool_calls": tools},
        "bos_token": bos,
        "eos_token": eos,
        "build_info": BUILD,
        "is_sleeping": !server.status().loaded,
        "max_body_bytes": server.limits.body,
    })
}

pub fn model(Server { about, .. }: &Server) -> Value {
    let created = DateTime::<Utc>::from(about.modified).timestamp();
    json!({"id": about.name, "object": "model", "created": created, "owned_by": "nibmul"})
}

pub fn models(server: &Server) -> Value {
    json!({"object": "list", "data": [model(server)]})
}

pub fn tags(Server { about, .. }: &Server) -> Value {
    let mut model = about.listing();
    model["modified_at"] = timestamp(about.modified).into();
    json!({"models": [model]})
}

pub fn running(server: &Server) -> Value {
    // Ollama, too, writes "never" as a date centuries away.
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    let (status, never) = (server.status().clone(), SystemTime::now() + CENTURY);
    let mut model = server.about.listing();
    // Clients take the share of `size` that is not on the GPU for layers that run on the CPU.
    let on_gpu = server.plan.gpu.as_ref().map(|gpu| gpu.account.total());
    let on_host = server.plan.placement.bytes();
    model["size"] = on_gpu.map_or(server.plan.host.total(), |bytes| bytes + on_host).into();
    model["size_vram"] = on_gpu.unwrap_or(0).into();
    model["expires_at"] =
        timestamp(status.expires.map_or(never, |expires| expires.min(never))).into();
    model["context_length"] = server.plan.workload.context.into();
    json!({"models": Vec::from_iter(status.loaded.then_some(model))})
}

pub fn show(server: &Server, mut fields: Fields) -> Result<Handled> {
    fields
        .text("model")?
        .or(fields.text("name")?)
        .ok_or_else(|| Failure::invalid("model is required"))?;
    fields.unsupported(&["verbose"])?;
    let (about, source, sampling) =
        (&server.about, server.vocabulary.template_source(), &server.defaults.sampling);
    let vocabulary = &server.vocabulary;
    let capabilities = [
        ("completion", true),
        ("tools", vocabulary.call_format().is_some()),
        ("thinking", vocabulary.format.reasons),
        ("insert", vocabulary.tokenizer.fim().is_some()),
        ("embedding", about.metadata.keys().any(|key| key.ends_with(".pooling_type"))),
    ];
    let capabilities = capabilities.into_iter().filter_map(|(name, has)| has.then_some(name));
    let mut reply = json!({
        "modelfile": format!("FROM {}\n", about.path),
        "parameters": format!(
            "num_ctx {}\ntemperature {}\ntop_k {}\ntop_p {}\nmin_p {}",
            server.plan.workload.context, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        ),
        "template": source,
        "license": about.metadata.get("general.license").and_then(Value::as_str).unwrap_or_default(),
        "details": about.details,
        "model_info": about.metadata,
        "capabilities": Vec::from_iter(capabilities),
        "modified_at": timestamp(about.modified),
    });
    // Clients fill their prompts up to this, so it is the context that we have room for.
    let family = about.details["family"].as_str().unwrap_or_default();
    reply["model_info"][format!("{family}.context_length")] = server.plan.workload.context.into();
    if let Some(system) = &server.modelfile.system {
        reply["system"] = json!(system);
    }
    if !server.modelfile.messages.is_empty() {
        reply["messages"] = json!(server.modelfile.messages);
    }
    Handled::json(server, reply)
}
