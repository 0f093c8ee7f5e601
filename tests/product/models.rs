//! Small models of every architecture, with weights that depend only on each tensor's name.

use half::f16;
use nibmul_kernels::Format::{self, *};

use crate::gguf::{File, Tensor, flag, float, int, ints, text, texts};

/// Every byte, one merge, and the end token.
pub const VOCABULARY: usize = 258;
pub const END: u32 = 257;
/// In place of a byte that UTF-8 never has.
pub const END_THINK: u32 = 255;

/// A name that ends in `-quantized` gets each of `FORMATS`; the others are all F32.
pub const PRESETS: [&str; 13] = [
    "llama",
    "granitemoe",
    "smallthinker",
    "smallthinker-window",
    "qwen2",
    "gemma3",
    "qwen3",
    "qwen3-yarn",
    "qwen3moe",
    "qwen35",
    "qwen35moe",
    "llama-quantized",
    "granitemoe-quantized",
];

/// The recorded logits depend on this list and its order, so a new format does not go in it.
const FORMATS: [(Format, u32); 12] = [
    (Q4_K, 12),
    (Q6_K, 14),
    (Q5_K, 13),
    (IQ4_XS, 23),
    (Q4_0, 2),
    (Q4_1, 3),
    (Q5_0, 6),
    (Q5_1, 7),
    (Q8_0, 8),
    (IQ4_NL, 20),
    (F16, 1),
    (BF16, 30),
];

/// A linear congruential generator, written out because the recorded logits depend on it.
pub struct Random(u64);

impl Random {
    pub fn new(name: &str) -> Self {
        Self(
            name.bytes()
                .fold(1, |seed: u64, byte| seed.wrapping_mul(131).wrapping_add(byte.into())),
        )
    }

    pub fn bits(&mut self) -> u32 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * (self.bits() >> 8) as f32 / (1 << 24) as f32
    }
}

/// Random blocks whose weights have a mean near 0 and a deviation near `deviation`.
fn blocks(random: &mut Random, format: Format, len: usize, deviation: f32) -> Vec<u8> {
    // Where `d` is, the deviation when it is 1, and the second factor that centres the weights.
    let (at, spread, centre) = match format {
        Q4_K => (0, 260.0, Some(7.5)),
        Q5_K => (0, 530.0, Some(15.5)),
        Q6_K => (208, 1370.0, None),
        IQ4_XS => (0, 1270.0, None),
        Q4_0 => (0, 4.6, None),
        Q4_1 => (0, 4.6, Some(-7.5)),
        Q5_0 => (0, 9.2, None),
        Q5_1 => (0, 9.2, Some(-15.5)),
        Q8_0 | IQ4_NL => (0, 72.0, None),
        _ => {
            let floats = (0..len).map(|_| random.between(-1.73, 1.73) * deviation);
            return match format {
                F16 => floats.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
                BF16 => floats.flat_map(|x| ((x.to_bits() >> 16) as u16).to_le_bytes()).collect(),
                _ => floats.flat_map(f32::to_le_bytes).collect(),
            };
        }
    };
    let mut bytes = vec![0; format.bytes(len)];
    bytes
        .chunks_mut(4)
        .for_each(|word| word.copy_from_slice(&random.bits().to_le_bytes()[..word.len()]));
    for block in bytes.chunks_mut(format.block_bytes()) {
        let d = random.between(0.7, 1.3) * deviation / spread;
        for (at, factor) in [(at, Some(d)), (2, centre.map(|centre| centre * d))] {
            factor.inspect(|&factor| {
                block[at..at + 2].copy_from_slice(&f16::from_f32(factor).to_le_bytes())
            });
        }
    }
    bytes
}

struct Builder {
    file: File,
    architecture: &'static str,
    /// The matrices take these in turn.
    formats: Vec<(Format, u32)>,
    width: usize,
    hidden: usize,
    experts: usize,
    matrices: usize,
}

pub fn model(preset: &'static str) -> File {
    with_experts(preset, 8)
}

/// The same weights, with a control token that ends the reasoning.
pub fn with_end_think(preset: &'static str) -> File {
    let mut file = model(preset);
    set_tokens(&mut file, &[(END_THINK, "</think>"), (END, "<end>")]);
    file
}

fn set_tokens(file: &mut File, controls: &[(u32, &str)]) {
    let hidden = |byte: &u8| matches!(byte, 0..=0x20 | 0x7f..=0xa0 | 0xad);
    let spelling = |byte: u8| {
        let code =
            if hidden(&byte) { 256 + (0..byte).filter(hidden).count() as u32 } else { byte.into() };
        char::from_u32(code).unwrap().to_string()
    };
    let mut tokens: Vec<_> = (0..=255).map(spelling).chain(["ab".into(), String::new()]).collect();
    controls.iter().for_each(|&(token, text)| tokens[token as usize] = text.into());
    let is_control = |token| controls.iter().any(|control| control.0 == token);
    file.set("tokenizer.ggml.tokens", texts(&tokens));
    file.set(
        "tokenizer.ggml.token_type",
        ints((0..=END).map(|token| if is_control(token) { 3 } else { 1 })),
    );
}

pub fn with_experts(preset: &'static str, experts: usize) -> File {
    sized(preset, experts, None, &FORMATS)
}

/// A model whose feed-forward matrices have this many rows or columns.
pub fn with_hidden(preset: &'static str, hidden: usize) -> File {
    sized(preset, 8, Some(hidden), &FORMATS)
}

/// A `-quantized` model whose matrices all have one of `FORMATS`.
pub fn all_in(preset: &'static str, format: Format) -> File {
    let entry = FORMATS.into_iter().find(|entry| entry.0 == format).unwrap();
    sized(preset, 8, None, &[entry])
}

fn sized(
    preset: &'static str,
    experts: usize,
    hidden: Option<usize>,
    formats: &[(Format, u32)],
) -> File {
    let (architecture, variant) = preset.split_once('-').unwrap_or((preset, ""));
    let quantized = variant == "quantized";
    let width = if quantized { 256 } else { 64 };
    let hidden = hidden.unwrap_or(width);
    let mut model = Builder {
        file: File::default(),
        architecture,
        formats: if quantized { formats.into() } else { vec![(F32, 0)] },
        width,
        hidden,
        experts,
        matrices: 0,
    };
    let layers = match architecture {
        "gemma3" => 7,
        "qwen35" | "qwen35moe" => 4,
        _ => 3,
    };
    model.metadata(layers, variant);
    model.tokenizer();
    model.matrix("token_embd", &[width, VOCABULARY], 2.0);
    if !matches!(architecture, "granitemoe" | "gemma3") {
        model.matrix("output", &[width, VOCABULARY], 2.0);
    }
    model.vector("output_norm.weight", &[width], 0.6, 1.5);
    if architecture == "llama" {
        model.vector("rope_freqs.weight", &[16], 1.0, 4.0);
    }
    (0..layers).for_each(|layer| model.layer(layer));
    model.file
}

impl Builder {
    fn metadata(&mut self, layers: usize, variant: &str) {
        let mut keys = vec![
            ("block_count", int(layers)),
            ("context_length", int(512)),
            ("embedding_length", int(self.width)),
            ("feed_forward_length", int(self.hidden)),
            ("attention.head_count", int(self.width / 16)),
            ("attention.head_count_kv", int(2)),
            ("attention.key_length", int(32)),
            ("attention.layer_norm_rms_epsilon", float(1e-5)),
            ("rope.freq_base", float(5000.0)),
        ];
        if self.has_experts() {
            keys.extend([("expert_count", int(self.experts)), ("expert_used_count", int(3))]);
        }
        match self.architecture {
            "granitemoe" => keys.extend([
                ("embedding_scale", float(3.0)),
                ("residual_scale", float(0.6)),
                ("attention.scale", float(0.125)),
                ("logit_scale", float(2.0)),
            ]),
            "smallthinker" if variant == "window" => {
                keys.extend([("expert_gating_func", int(1)), ("attention.sliding_window", int(8))])
            }
            "qwen3" if variant == "yarn" => keys.extend([
                ("context_length", int(2048)),
                ("rope.scaling.type", text("yarn")),
                ("rope.scaling.factor", float(4.0)),
                ("rope.scaling.original_context_length", int(512)),
            ]),
            "gemma3" => keys.extend([
                ("attention.sliding_window", int(8)),
                ("rope.scaling.type", text("linear")),
                ("rope.scaling.factor", float(8.0)),
            ]),
            "smallthinker" => keys.push(("expert_gating_func", int(2))),
            "qwen35" | "qwen35moe" => keys.extend([
                ("rope.dimension_count", int(8)),
                ("full_attention_interval", int(4)),
                ("expert_shared_feed_forward_length", int(96)),
                ("ssm.conv_kernel", int(4)),
                ("ssm.state_size", int(32)),
                ("ssm.group_count", int(2)),
                ("ssm.time_step_rank", int(4)),
            ]),
            _ => {}
        }
        self.file.set("general.architecture", text(self.architecture));
        for (key, value) in keys {
            self.file.set(&format!("{}.{key}", self.architecture), value);
        }
    }

    fn tokenizer(&mut self) {
        set_tokens(&mut self.file, &[(END, "<end>")]);
        let template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}\
                        {% if enable_thinking is defined %}{{ 'T' if enable_thinking else 'F' }}{% endif %}";
        for (key, value) in [
            ("ggml.model", text("gpt2")),
            ("ggml.pre", text("gpt-2")),
            ("ggml.merges", texts(&["a b".into()])),
            ("ggml.eos_token_id", int(END as usize)),
            ("ggml.add_bos_token", flag(false)),
            ("chat_template", text(template)),
        ] {
            self.file.set(&format!("tokenizer.{key}"), value);
        }
    }

    fn has_experts(&self) -> bool {
        self.architecture.ends_with("moe") || self.architecture == "smallthinker"
    }

    fn layer(&mut self, layer: usize) {
        let (name, width) = (|part: &str| format!("blk.{layer}.{part}"), self.width);
        let hybrid = self.architecture.starts_with("qwen35");
        self.vector(&name("attn_norm.weight"), &[width], 0.6, 1.5);
        self.vector(
            &name(if hybrid { "post_attention_norm.weight" } else { "ffn_norm.weight" }),
            &[width],
            0.6,
            1.5,
        );
        if hybrid && layer < 3 {
            for (part, rows) in
                [("attn_qkv", 256), ("attn_gate", 128), ("ssm_alpha", 4), ("ssm_beta", 4)]
            {
                self.matrix(&name(part), &[width, rows], 1.0);
            }
            self.matrix(&name("ssm_out"), &[128, width], 0.3);
            self.vector(&name("ssm_conv1d.weight"), &[4, 256], -1.0, 1.0);
            self.vector(&name("ssm_a"), &[4], -1.0, -0.03);
            self.vector(&name("ssm_dt.bias"), &[4], -2.0, 0.0);
            self.vector(&name("ssm_norm.weight"), &[32], 0.6, 1.5);
        } else {
            self.matrix(&name("attn_q"), &[width, if hybrid { 4 * width } else { 2 * width }], 1.5);
            self.matrix(&name("attn_k"), &[width, 64], 1.0);
            self.matrix(&name("attn_v"), &[width, 64], 1.0);
            self.matrix(&name("attn_output"), &[2 * width, width], 0.3);
            if self.architecture == "qwen2" {
                for (part, len) in [("attn_q", 2 * width), ("attn_k", 64), ("attn_v", 64)] {
                    self.vector(&name(&format!("{part}.bias")), &[len], -1.0, 1.0);
                }
            }
            if self.architecture == "gemma3" {
                self.vector(&name("post_attention_norm.weight"), &[width], 0.3, 0.9);
                self.vector(&name("post_ffw_norm.weight"), &[width], 0.3, 0.9);
            }
            if self.architecture.starts_with("qwen3") || self.architecture == "gemma3" {
                self.vector(&name("attn_q_norm.weight"), &[32], 0.6, 1.9);
                self.vector(&name("attn_k_norm.weight"), &[32], 0.6, 1.9);
            }
        }
        if !self.has_experts() {
            return self.glu(layer, "", self.hidden, &[]);
        }
        self.vector(&name("ffn_gate_inp.weight"), &[width, self.experts], -0.3, 0.3);
        self.glu(layer, "_exps", self.hidden, &[self.experts]);
        if hybrid {
            self.vector(&name("ffn_gate_inp_shexp.weight"), &[width], -0.3, 0.3);
            self.glu(layer, "_shexp", 96, &[]);
        }
    }

    fn glu(&mut self, layer: usize, suffix: &str, hidden: usize, stack: &[usize]) {
        let (widening, narrowing) = ([self.width, hidden], [hidden, self.width]);
        for (part, shape, gain) in
            [("gate", widening, 1.0), ("up", widening, 1.0), ("down", narrowing, 0.3)]
        {
            self.matrix(
                &format!("blk.{layer}.ffn_{part}{suffix}"),
                &[&shape, stack].concat(),
                gain,
            );
        }
    }

    /// `gain` is the size of its output, for an input of size 1.
    fn matrix(&mut self, name: &str, shape: &[usize], gain: f32) {
        let (format, kind) = self.formats[self.matrices % self.formats.len()];
        self.matrices += 1;
        let data = blocks(
            &mut Random::new(name),
            format,
            shape.iter().product(),
            gain / (shape[0] as f32).sqrt(),
        );
        self.file
            .tensors
            .insert(format!("{name}.weight"), Tensor { shape: shape.into(), kind, data });
    }

    fn vector(&mut self, name: &str, shape: &[usize], low: f32, high: f32) {
        let mut random = Random::new(name);
        let data = (0..shape.iter().product())
            .flat_map(|_: usize| random.between(low, high).to_le_bytes())
            .collect();
        self.file.tensors.insert(name.into(), Tensor { shape: shape.into(), kind: 0, data });
    }
}
