//! Small safetensors models, for the tests of conversion and of downloads.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::Path;
use std::sync::Mutex;

use nibmul_kernels::Format;
use serde_json::{Value, json};

use super::{Limits, Progress};

pub const UNLIMITED: Limits = Limits { memory: None, threads: 2 };

#[track_caller]
pub fn assert_refused<T: Debug>(result: crate::Result<T>, cause: &str) {
    let message = result.expect_err(cause).to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

/// Keeps the notes, and each task's label, total, and bytes done.
#[derive(Default)]
pub struct Recorder {
    pub tasks: Mutex<Vec<(String, u64, u64)>>,
    pub notes: Mutex<Vec<String>>,
}

impl Progress for Recorder {
    fn start(&self, label: &str, total_bytes: u64) {
        self.tasks.lock().unwrap().push((label.into(), total_bytes, 0));
    }

    fn advance(&self, bytes: u64) {
        self.tasks.lock().unwrap().last_mut().unwrap().2 += bytes;
    }

    fn finish(&self) {}

    fn note(&self, text: &str) {
        self.notes.lock().unwrap().push(text.into());
    }
}

pub struct TinyModel {
    /// The JSON files, by name.
    pub json: BTreeMap<&'static str, Value>,
    /// Shapes and weights.
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub format: Format,
    pub shards: usize,
}

impl TinyModel {
    /// Two query heads and one key-value head of size 4, and 8 tokens. With experts it is Granite.
    pub fn new(layers: usize, width: usize, hidden: usize, experts: Option<usize>) -> Self {
        let config = json!({
            "model_type": if experts.is_some() { "granitemoe" } else { "llama" },
            "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden,
            "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "vocab_size": 8,
            "num_local_experts": experts, "residual_multiplier": 0.25,
            "tie_word_embeddings": true, "rope_scaling": null, "eos_token_id": 4,
        });
        let tokenizer = json!({
            "added_tokens": [
                {"id": 4, "content": "<end>", "special": true},
                {"id": 5, "content": "<tool>", "special": false},
                {"id": 0, "content": "<s>", "special": true},
            ],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
            "model": {
                "type": "BPE", "vocab": {"aé": 3, "<s>": 0, "a": 1, "é": 2}, "merges": [["a", "é"]],
            },
        });
        let settings = json!({"bos_token": {"content": "<s>"}, "chat_template": "{{ messages }}"});
        let json = BTreeMap::from([
            ("config.json", config),
            ("tokenizer.json", tokenizer),
            ("tokenizer_config.json", settings),
        ]);
        let mut model = Self { json, tensors: BTreeMap::new(), format: Format::BF16, shards: 1 };
        model.add("model.embed_tokens.weight", &[8, width]);
        model.add("model.norm.weight", &[width]);
        for layer in 0..layers {
            let mut add = |name: &str, shape: &[usize]| {
                model.add(&format!("model.layers.{layer}.{name}.weight"), shape)
            };
            add("input_layernorm", &[width]);
            add("post_attention_layernorm", &[width]);
            add("self_attn.q_proj", &[8, width]);
            add("self_attn.k_proj", &[4, width]);
            add("self_attn.v_proj", &[4, width]);
            add("self_attn.o_proj", &[width, 8]);
            if let Some(experts) = experts {
                add("block_sparse_moe.router.layer", &[experts, width]);
                add("block_sparse_moe.input_linear", &[experts, 2 * hidden, width]);
                add("block_sparse_moe.output_linear", &[experts, width, hidden]);
            } else {
                add("mlp.gate_proj", &[hidden, width]);
                add("mlp.up_proj", &[hidden, width]);
                add("mlp.down_proj", &[width, hidden]);
            }
        }
        model
    }

    pub fn llama() -> Self {
        Self::new(1, 32, 64, None)
    }

    /// Adds seeded weights that every float format holds exactly.
    pub fn add(&mut self, name: &str, shape: &[usize]) {
        let mut state = self.tensors.len() as u32;
        let weight = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            f32::from((state >> 24) as i8) / 128.0
        };
        let weights = (0..shape.iter().product()).map(weight).collect();
        self.tensors.insert(name.into(), (shape.into(), weights));
    }

    /// Sets the keys of `changes` in a JSON file, which is added if need be.
    pub fn with(mut self, file: &'static str, changes: Value) -> Self {
        let object = self.json.entry(file).or_insert(json!({})).as_object_mut().unwrap();
        object.extend(changes.as_object().unwrap().clone());
        self
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files: BTreeMap<String, Vec<u8>> = self
            .json
            .iter()
            .map(|(name, json)| ((*name).into(), json.to_string().into()))
            .collect();
        let mut index = json!({});
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", shard + 1),
            };
            let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
            for (name, (shape, weights)) in self.tensors.iter().skip(shard).step_by(self.shards) {
                let (start, dtype) = (data.len(), self.format.to_string());
                data.resize(start + self.format.bytes(weights.len()), 0);
                self.format.quantize(weights, &mut data[start..]);
                header[name] =
                    json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
                index[name] = json!(file);
            }
            let header = header.to_string().into_bytes();
            files.insert(file, [(header.len() as u64).to_le_bytes().into(), header, data].concat());
        }
        if self.shards > 1 {
            let text = json!({"weight_map": index}).to_string();
            files.insert("model.safetensors.index.json".into(), text.into());
        }
        files
    }

    pub fn write(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        self.files().iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
    }
}
