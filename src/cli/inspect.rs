//! `inspect`: what a model is, and where its memory would go.

use std::collections::BTreeMap;

use clap::Args;
use serde_json::{Map, json};

use super::load::{self, Drafting, Load};
use super::output::{print, print_json};
use crate::error::{Result, excerpt};
use crate::generate::Blueprint;
use crate::gguf::{Gguf, TensorType};
use crate::size::{MIB, Size};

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

fn by_name(parts: &[(&str, u64)]) -> Map<String, serde_json::Value> {
    parts.iter().map(|&(part, bytes)| (part.into(), bytes.into())).collect()
}

fn table(parts: &[(&str, u64)]) -> String {
    let total = ("total", parts.iter().map(|part| part.1).sum());
    let line = |(part, bytes): (&str, u64)| {
        format!("  {:<16}{:>14}\n", part.replace('_', " "), Size(bytes))
    };
    parts.iter().copied().filter(|part| part.1 > 0).chain([total]).map(line).collect()
}

impl Inspect {
    pub fn execute(self) -> Result<()> {
        let mut options = self.load.options()?;
        options.draft = self.drafting.is_on();
        let gguf = Gguf::open(&self.load.resolve()?)?;
        let name =
            gguf.metadata.get::<&str>("general.name").ok().flatten().unwrap_or("").to_owned();
        let mut types = BTreeMap::<TensorType, (u64, u64)>::new();
        for tensor in &gguf.tensors {
            let (count, bytes) = types.entry(tensor.kind).or_default();
            (*count, *bytes) = (*count + 1, *bytes + tensor.bytes);
        }
        let blueprint = Blueprint::new(gguf)?;
        let plan = load::plan(&blueprint, &options, None)?;
        let (model, parts, slots) = (&blueprint.model, plan.parts(&blueprint), plan.cache_slots());
        let experts: usize = model.mixtures().map(|mixture| mixture.bank.count).sum();
        let worst = plan.placement.streamed_bytes() + slots.map_or(0, |_| blueprint.expert_bytes());

        if self.json {
            let tensors = |&(count, bytes): &(u64, u64)| json!({"tensors": count, "bytes": bytes});
            return print_json(&json!({
                "name": name,
                "architecture": model.architecture,
                "tensor_types": types.iter().map(|(kind, sums)| (kind.to_string(), tensors(sums))).collect::<Map<_, _>>(),
                "context": plan.context,
                "batch": plan.batch,
                "budget_bytes": plan.budget,
                "minimum_memory_bytes": plan.minimum,
                "plan": by_name(&parts),
                "device": plan.device_name(),
                "gpu": plan.gpu.as_ref().map(|gpu| json!({
                    "budget_bytes": gpu.budget,
                    "minimum_memory_bytes": gpu.minimum,
                    "plan": by_name(&gpu.parts),
                })),
                "experts": experts,
                "experts_in_memory": slots.unwrap_or(experts),
                "token_bytes": blueprint.token_bytes(),
                "worst_token_disk_bytes": worst,
            }));
        }

        let mut text = format!("name          {}\n", excerpt(&name));
        text += &format!(
            "architecture  {}, {} tokens\n\ntensors\n",
            model.architecture,
            model.vocabulary_len()
        );
        for (kind, (count, bytes)) in types {
            text += &format!("  {:<10}{count:>6}{:>14}\n", kind.to_string(), Size(bytes));
        }
        let budget = plan
            .budget
            .map_or("no budget".into(), |budget| format!("a budget of {}", Size(budget)));
        text += &format!(
            "\nmemory, with {budget}, context {} and batch {}\n",
            plan.context, plan.batch
        );
        text += &table(&parts);
        if let Some(gpu) = &plan.gpu {
            text += &format!("\nGPU memory, with a budget of {}\n", Size(gpu.budget));
            text += &table(&gpu.parts);
        }
        if let Some(slots) = slots {
            text += &format!("\nThe cache holds {slots} of {experts} experts.");
        }
        text += &format!(
            "\nA token reads {}, and at worst {} of it from the disk.",
            Size(blueprint.token_bytes()),
            Size(worst)
        );
        text += &format!("\nThe minimum is --memory {}M", plan.minimum.div_ceil(MIB));
        if let Some(gpu) = &plan.gpu {
            text += &format!(" and --gpu-memory {}M", gpu.minimum.div_ceil(MIB));
        }
        print(text + ".\n")
    }
}
