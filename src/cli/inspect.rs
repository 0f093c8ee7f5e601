//! `inspect`: what a GGUF holds, and where its memory would go or what keeps it from running.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use serde_json::{Map, Value, json};

use super::load::{self, Drafting, Load};
use super::output::{print, print_json};
use crate::error::{Error, Result, escape_controls, excerpt};
use crate::generate::{Account, ModelSpec, Options, Plan};
use crate::gguf::{self, Gguf, Header, TensorType};
use crate::hub::{self, Located, Purpose};
use crate::setting::Setting;
use crate::size::Size;

#[derive(Args)]
pub struct Inspect {
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    drafting: Drafting,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn execute(self) -> Result<()> {
        let mut options = self.load.options()?;
        self.drafting.apply(&mut options);
        let modelfile = hub::modelfile(&self.load.name.model)?;
        options.context = options.context.or(modelfile.parameters.context());
        let (gguf, obstacle) = match self.load.locate(Purpose::Describe)? {
            Located::File(path) => open(path)?,
            Located::Remote(gguf) => (gguf, None),
        };
        let contents = Contents::of(&gguf);
        let spec = obstacle.map_or_else(|| ModelSpec::or_obstacles(gguf), |only| Err(vec![only]));
        let outcome = match spec {
            Ok(spec) => match load::plan(&spec, &options, None) {
                Ok(plan) => Ok(Planned { spec, plan }),
                Err(error) if is_about_a_flag(&error, &options) => return Err(error),
                Err(obstacle) => Err(vec![obstacle]),
            },
            Err(obstacles) => Err(obstacles),
        };
        match self.json {
            true => print_json(&json(&contents, &outcome)),
            false => print(text(&contents, &outcome)),
        }
    }
}

/// The model at `path`. If that is a GGUF but not a whole model, the file alone and the reason.
fn open(path: PathBuf) -> Result<(Gguf, Option<Error>)> {
    match Gguf::open(&path) {
        Ok(gguf) => Ok((gguf, None)),
        Err(obstacle) => {
            let Header { metadata, tensors } = Header::open(&path)?;
            Ok((Gguf { metadata, tensors, shards: vec![path] }, Some(obstacle)))
        }
    }
}

/// A budget or a GPU that was asked for and cannot work is an error, as in any other command.
fn is_about_a_flag(error: &Error, options: &Options) -> bool {
    match error {
        Error::BudgetTooSmall { .. } => options.memory.is_some(),
        Error::Unsupported(_) => {
            options.device.as_deref().is_some_and(|name| name.starts_with("cuda"))
        }
        _ => true,
    }
}

/// What can be said of any GGUF.
struct Contents {
    name: String,
    architecture: Option<String>,
    tokens: Option<usize>,
    /// The number of tensors, and their bytes.
    types: BTreeMap<TensorType, (u64, u64)>,
}

impl Contents {
    fn of(Gguf { metadata, tensors, .. }: &Gguf) -> Self {
        let text = |key| metadata.get::<&str>(key).ok().flatten().map(str::to_owned);
        let mut types = BTreeMap::<_, (u64, u64)>::new();
        for tensor in tensors {
            let (count, bytes) = types.entry(tensor.kind).or_default();
            (*count, *bytes) = (*count + 1, bytes.saturating_add(tensor.bytes));
        }
        let tokens = match metadata.value("tokenizer.ggml.tokens") {
            Some(gguf::Value::Strings(tokens)) => Some(tokens.len()),
            _ => None,
        };
        let (name, architecture) = (text("general.name"), text("general.architecture"));
        Self { name: name.unwrap_or_default(), architecture, tokens, types }
    }
}

struct Planned {
    spec: ModelSpec,
    plan: Plan,
}

impl Planned {
    fn experts(&self) -> usize {
        self.spec.catalog.experts.iter().map(|layer| layer.count).sum()
    }

    fn worst_token_disk_bytes(&self) -> u64 {
        let experts = self.plan.placement.slots().map_or(0, |_| self.spec.expert_bytes());
        self.plan.placement.streamed_bytes() + experts
    }
}

/// Every field is always there. Those of the plan are null for a model that cannot run.
fn json(contents: &Contents, outcome: &Result<Planned, Vec<Error>>) -> Value {
    let by_name = |account: &Account| -> Map<_, _> {
        account.parts().map(|(part, bytes)| (part.name().into(), bytes.into())).collect()
    };
    let types = contents.types.iter().map(|(kind, &(count, bytes))| {
        let known = kind.is_supported();
        (kind.to_string(), json!({"tensors": count, "bytes": bytes, "supported": known}))
    });
    let (planned, obstacles) = (outcome.as_ref().ok(), outcome.as_ref().err());
    let plan = planned.map(|planned| &planned.plan);
    json!({
        "name": contents.name,
        "architecture": contents.architecture,
        "runs": planned.is_some(),
        "obstacles": Vec::from_iter(obstacles.into_iter().flatten().map(Error::to_string)),
        "warnings": planned.map_or(vec![], |it| it.spec.warnings(it.plan.workload.context)),
        "tensor_types": Map::from_iter(types),
        "context": plan.map(|plan| plan.workload.context),
        "batch": plan.map(|plan| plan.workload.batch),
        "budget_bytes": plan.and_then(|plan| plan.budget),
        "minimum_memory_bytes": plan.map(|plan| plan.minimum),
        "plan": plan.map(|plan| by_name(&plan.host)),
        "device": plan.map(Plan::device_name),
        "gpu": plan.and_then(|plan| plan.gpu.as_ref()).map(|gpu| json!({
            "budget_bytes": gpu.budget,
            "minimum_memory_bytes": gpu.minimum,
            "plan": by_name(&gpu.account),
        })),
        "experts": planned.map(Planned::experts),
        "experts_in_memory": planned.map(|it| it.plan.cache_slots().unwrap_or(it.experts())),
        "tiers": planned.map(|it| it.plan.tiers(&it.spec.catalog)),
        "token_bytes": planned.map(|it| it.spec.token_bytes()),
        "worst_token_disk_bytes": planned.map(Planned::worst_token_disk_bytes),
    })
}

fn text(contents: &Contents, outcome: &Result<Planned, Vec<Error>>) -> String {
    let mut text = format!("name          {}\n", excerpt(&contents.name));
    text += &format!(
        "architecture  {}{}\n\ntensors\n",
        excerpt(contents.architecture.as_deref().unwrap_or("none")),
        contents.tokens.map(|tokens| format!(", {tokens} tokens")).unwrap_or_default()
    );
    for (kind, &(count, bytes)) in &contents.types {
        let size = if kind.is_supported() { Size(bytes).to_string() } else { "unsupported".into() };
        text += &format!("  {:<10}{count:>6}{size:>14}\n", kind.to_string());
    }
    match outcome {
        Ok(planned) => text + &plan_text(planned),
        Err(obstacles) => {
            let line = |error: &Error| format!("  {}\n", escape_controls(&error.to_string(), &[]));
            text + "\nnibmul cannot run this file:\n"
                + &String::from_iter(obstacles.iter().map(line))
        }
    }
}

fn plan_text(planned @ Planned { spec, plan }: &Planned) -> String {
    let budget =
        plan.budget.map_or("no budget".into(), |budget| format!("a budget of {}", Size(budget)));
    let mut text = format!(
        "\nmemory, with {budget}, context {} and batch {}\n",
        plan.workload.context, plan.workload.batch
    );
    text += &table(&plan.host);
    if let Some(gpu) = &plan.gpu {
        text += &format!("\nGPU memory, with a budget of {}\n", Size(gpu.budget));
        text += &table(&gpu.account);
    }
    let tiers = plan.tiers(&spec.catalog);
    text += &format!("\n{:<18}{:>14}{:>14}{:>10}\n", "weights", "dense", "experts", "how many");
    for (name, tier) in [("GPU", tiers.gpu), ("RAM", tiers.ram), ("disk", tiers.disk)] {
        let [dense, experts] = [tier.dense_bytes, tier.expert_bytes].map(Size);
        text += &format!("  {name:<16}{dense:>14}{experts:>14}{:>10}\n", tier.experts);
    }
    text += &format!(
        "\nA token reads {}, and at worst {} of it from the disk.",
        Size(spec.token_bytes()),
        Size(planned.worst_token_disk_bytes())
    );
    text += &format!("\nThe minimum is {}", Setting::MemoryOf(plan.minimum));
    if let Some(gpu) = &plan.gpu {
        let (host, gpu) = (Setting::MemoryOf(gpu.host_minimum), Setting::GpuMemoryOf(gpu.minimum));
        text += &format!(". With {host}, the GPU's is {gpu}");
    }
    text + ".\n"
}

fn table(account: &Account) -> String {
    let used = account.parts().filter(|&(_, bytes)| bytes > 0);
    let lines = used.map(|(part, bytes)| (part.name(), bytes)).chain([("total", account.total())]);
    lines
        .map(|(name, bytes)| format!("  {:<16}{:>14}\n", name.replace('_', " "), Size(bytes)))
        .collect()
}
