//! Which format each tensor gets: the same choices as llama-quantize makes.

use std::fmt;
use std::str::FromStr;

use nibmul_kernels::Format;

use super::source::{Source, SourceTensor};
use crate::error::{Result, fail};
use crate::gguf::TensorInfo;

/// A mix of tensor formats to convert to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// About 4.9 bits a weight: Q4_K, with Q6_K where errors matter most.
    #[default]
    Q4KM,
    /// 8.5 bits a weight.
    Q8_0,
    /// Half-precision floats.
    F16,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = [Self::Q4KM, Self::Q8_0, Self::F16].into_iter();
        all.find(|target| target.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            "nibmul converts only to q4_k_m, q8_0 or f16; llama-quantize writes other types".into()
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Q4KM => "q4_k_m",
            Self::Q8_0 => "q8_0",
            Self::F16 => "f16",
        })
    }
}

/// Other architectures have tensors that need rules of their own.
const ARCHITECTURES: [&str; 7] =
    ["llama", "granitemoe", "smallthinker", "qwen3", "qwen3moe", "qwen35", "qwen35moe"];

/// Puts the source's tensors in the order of their layers, marks its metadata as `target`, and
/// describes the tensors to write.
pub fn assign(source: &mut Source, target: Target) -> Result<Vec<TensorInfo>> {
    source.tensors.sort_by(|a, b| (layer(&a.name), &a.name).cmp(&(layer(&b.name), &b.name)));
    let mut mix = Q4KMix::new(source)?;
    let file_type: u32 = match target {
        Target::Q4KM => 15,
        Target::Q8_0 => 7,
        Target::F16 => 1,
    };
    source.metadata.set("general.file_type", file_type);
    source.metadata.set("general.quantization_version", 2u32);
    let describe = |tensor: &SourceTensor| {
        let format = match target {
            _ if !is_quantized(tensor) => tensor.unquantized,
            Target::Q4KM => fit_rows(mix.next(&tensor.name), tensor.shape[0]),
            Target::Q8_0 => fit_rows(Format::Q8_0, tensor.shape[0]),
            Target::F16 => Format::F16,
        };
        TensorInfo::new(tensor.name.clone(), tensor.shape.clone(), format.into())
    };
    source.tensors.iter().map(describe).collect()
}

fn layer(name: &str) -> Option<u64> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// Norms, routers and convolutions are small, and sensitive to error.
fn is_quantized(tensor: &SourceTensor) -> bool {
    let exempt = ["_norm.weight", "ffn_gate_inp.weight", "ssm_conv1d"];
    tensor.name.ends_with("weight")
        && tensor.shape.iter().skip(1).any(|&size| size > 1)
        && !exempt.iter().any(|part| tensor.name.contains(part))
}

/// `format`, or one at least as precise whose blocks divide the rows.
fn fit_rows(format: Format, row_len: u64) -> Format {
    let small_blocks = match format {
        Format::Q4_K => Format::Q5_0,
        Format::Q5_K => Format::Q5_1,
        _ => Format::Q8_0,
    };
    let divides = |format: &Format| row_len.is_multiple_of(format.block_len() as u64);
    [format, small_blocks].into_iter().find(divides).unwrap_or(Format::F16)
}

fn projects_values(name: &str) -> bool {
    ["attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight"]
        .iter()
        .any(|end| name.ends_with(end))
}

/// Q4_K_M's choices, for tensors that come in the order of their layers.
struct Q4KMix {
    head: &'static str,
    layers: u64,
    value_projections: u64,
    value_projections_seen: u64,
    /// In these two kinds of model attention is a small share, so more bits there cost little.
    has_eight_experts: bool,
    is_llama_70b: bool,
}

impl Q4KMix {
    fn new(source: &Source) -> Result<Self> {
        let architecture: &str = source.metadata.require("general.architecture")?;
        if !ARCHITECTURES.contains(&architecture) {
            fail!(
                Unsupported,
                "cannot convert the architecture {architecture:?}: supported are {}",
                ARCHITECTURES.join(", ")
            );
        }
        let key = |name: &str| format!("{architecture}.{name}");
        let layers = source.metadata.require::<u32>(&key("block_count"))?.into();
        let heads = |name| source.metadata.get::<u64>(&key(name)).ok().flatten();
        let is_grouped = heads("attention.head_count_kv")
            .is_some_and(|kv_heads| Some(kv_heads) != heads("attention.head_count"));
        let names = || source.tensors.iter().map(|tensor| tensor.name.as_str());
        let is_tied = !names().any(|name| name == "output.weight");
        Ok(Self {
            head: if is_tied { "token_embd.weight" } else { "output.weight" },
            layers,
            value_projections: names().filter(|name| projects_values(name)).count() as u64,
            value_projections_seen: 0,
            has_eight_experts: source.metadata.get::<u64>(&key("expert_count"))? == Some(8),
            is_llama_70b: architecture == "llama" && layers == 80 && is_grouped,
        })
    }

    fn next(&mut self, name: &str) -> Format {
        if name == self.head {
            Format::Q6_K
        } else if projects_values(name) {
            self.value_projections_seen += 1;
            match promoted(self.value_projections_seen - 1, self.value_projections) {
                _ if self.has_eight_experts => Format::Q8_0,
                Format::Q4_K if self.is_llama_70b => Format::Q5_K,
                format => format,
            }
        } else if name.contains("ffn_down") {
            promoted(layer(name).unwrap_or(0), self.layers)
        } else if self.has_eight_experts && name.ends_with("attn_k.weight") {
            Format::Q8_0
        } else if self.has_eight_experts && name.ends_with("attn_output.weight") {
            Format::Q5_K
        } else {
            Format::Q4_K
        }
    }
}

/// Q6_K for the first and last eighth of a series, and for every third member in between.
fn promoted(index: u64, count: u64) -> Format {
    let middle = count / 8..7 * count / 8;
    let is_plain = middle.contains(&index) && (index - middle.start) % 3 != 2;
    if is_plain { Format::Q4_K } else { Format::Q6_K }
}
