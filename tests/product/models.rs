//! Small models of every architecture, with weights that depend only on each tensor's name.

#[path = "families.rs"]
mod families;

use half::f16;
use nibmul_kernels::Format::{self, *};

use super::gguf::{File, Tensor, Value, flag, float, int, ints, text, texts};

/// Every byte, one merge, and the end token.
pub const VOCABULARY: usize = 258;
pub const END: u32 = 257;
/// In place of a byte that UTF-8 never has.
pub const END_THINK: u32 = 255;

/// An architecture, and perhaps a variant. `-quantized` gets each of `FORMATS`, and the rest F32.
pub const PRESETS: &[&str] = &[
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
    "qwen3next",
    "qwen4exp",
    "gpt-oss",
    "gemma4",
    "gemma4-e",
    "glm4moe",
    "minimax-m2",
    "deepseek2",
    "deepseek4",
    "glm5-next",
    "nemotron_h",
    "nemotron_h_moe",
    "mistral3",
    "phi3",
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
    variant: &'static str,
    /// `blk.N.` inside a layer.
    prefix: String,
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
    let variant_of = |name| match preset.strip_prefix(name)? {
        "" => Some(""),
        rest => rest.strip_prefix('-'),
    };
    let (architecture, variant, family) = families::ALL
        .iter()
        .find_map(|&(name, family)| Some((name, variant_of(name)?, family)))
        .expect("`ALL` in families.rs has the preset's architecture");
    let quantized = variant == "quantized";
    let width = if quantized { 256 } else { 64 };
    let mut model = Builder {
        file: File::default(),
        architecture,
        variant,
        prefix: String::new(),
        formats: if quantized { formats.into() } else { vec![(F32, 0)] },
        width,
        hidden: hidden.unwrap_or(width),
        experts,
        matrices: 0,
    };
    model.file.set("general.architecture", text(architecture));
    model.keys([
        ("context_length", int(512)),
        ("embedding_length", int(width)),
        ("feed_forward_length", int(model.hidden)),
        ("attention.head_count", int(width / 16)),
        ("attention.head_count_kv", int(2)),
        ("attention.key_length", int(32)),
        ("attention.layer_norm_rms_epsilon", float(1e-5)),
        ("rope.freq_base", float(5000.0)),
    ]);
    model.tokenizer();
    model.matrix("token_embd", &[width, VOCABULARY], 2.0);
    family(&mut model);
    model.file
}

impl Builder {
    /// Sets keys, which are named without the architecture's prefix.
    fn keys<const N: usize>(&mut self, keys: [(&str, Value); N]) {
        for (key, value) in keys {
            self.file.set(&format!("{}.{key}", self.architecture), value);
        }
    }

    /// Inside `layer`, tensors are named without `blk.N.`.
    fn layers(&mut self, count: usize, layer: impl Fn(&mut Self, usize)) {
        self.keys([("block_count", int(count))]);
        for index in 0..count {
            self.prefix = format!("blk.{index}.");
            layer(self, index);
        }
        self.prefix.clear();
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

    /// The final norm, and a matrix of logits that is not tied to the embeddings.
    fn head(&mut self) {
        self.matrix("output", &[self.width, VOCABULARY], 2.0);
        self.norms(["output_norm"]);
    }

    /// Norms as wide as the residual.
    fn norms<const N: usize>(&mut self, stems: [&str; N]) {
        stems.into_iter().for_each(|stem| self.norm(stem, self.width));
    }

    fn norm(&mut self, stem: &str, width: usize) {
        self.vector(&format!("{stem}.weight"), &[width], 0.6, 1.5);
    }

    fn bias(&mut self, stem: &str, shape: &[usize]) {
        self.vector(&format!("{stem}.bias"), shape, -1.0, 1.0);
    }

    /// The four projections for the usual heads: `width / 16` of 32, which share two KV heads.
    fn attention(&mut self) {
        self.projections([2 * self.width, 64, 64, 2 * self.width]);
    }

    /// The same for queries, keys, values and results of these widths. One of 0 has no matrix.
    fn projections(&mut self, [q, k, v, results]: [usize; 4]) {
        for (stem, rows, gain) in [("attn_q", q, 1.5), ("attn_k", k, 1.0), ("attn_v", v, 1.0)] {
            if rows > 0 {
                self.matrix(stem, &[self.width, rows], gain);
            }
        }
        self.matrix("attn_output", &[results, self.width], 0.3);
    }

    fn qkv_biases(&mut self) {
        for (stem, len) in [("attn_q", 2 * self.width), ("attn_k", 64), ("attn_v", 64)] {
            self.bias(stem, &[len]);
        }
    }

    fn qk_norms(&mut self, size: usize) {
        self.vector("attn_q_norm.weight", &[size], 0.6, 1.9);
        self.vector("attn_k_norm.weight", &[size], 0.6, 1.9);
    }

    fn dense(&mut self) {
        self.glu("", self.hidden, &[]);
    }

    /// A router that chooses three, and its experts.
    fn experts(&mut self) {
        self.keys([("expert_count", int(self.experts)), ("expert_used_count", int(3))]);
        self.vector("ffn_gate_inp.weight", &[self.width, self.experts], -0.3, 0.3);
        self.glu("_exps", self.hidden, &[self.experts]);
    }

    fn glu(&mut self, suffix: &str, hidden: usize, stack: &[usize]) {
        let (widening, narrowing) = ([self.width, hidden], [hidden, self.width]);
        for (part, shape, gain) in
            [("gate", widening, 1.0), ("up", widening, 1.0), ("down", narrowing, 0.3)]
        {
            self.matrix(&format!("ffn_{part}{suffix}"), &[&shape, stack].concat(), gain);
        }
    }

    /// `gain` is the size of its output, for an input of size 1.
    fn matrix(&mut self, name: &str, shape: &[usize], gain: f32) {
        let name = &format!("{}{name}", self.prefix);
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
        let name = format!("{}{name}", self.prefix);
        let mut random = Random::new(&name);
        let data = (0..shape.iter().product())
            .flat_map(|_: usize| random.between(low, high).to_le_bytes())
            .collect();
        self.file.tensors.insert(name, Tensor { shape: shape.into(), kind: 0, data });
    }
}
