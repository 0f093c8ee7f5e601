//! What an Ollama model's Modelfile says about how it answers.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Number;

use crate::error::{Result, excerpt};
use crate::generate::{Penalties, Sampling};
use crate::text::Message;

/// These choose how fast an answer comes, or only qualify a sampler that gets a warning itself.
#[rustfmt::skip]
const HARMLESS: [&str; 14] = [
    "f16_kv", "low_vram", "main_gpu", "mirostat_eta", "mirostat_tau", "num_batch", "num_gpu",
    "num_gqa", "num_keep", "num_thread", "numa", "penalize_newline", "use_mlock", "use_mmap",
];

/// Defaults that flags and requests override. A model from anywhere else has an empty one.
#[derive(Clone, Debug, Default)]
pub struct Modelfile {
    pub system: Option<String>,
    /// Turns that come before the user's own.
    pub messages: Vec<Message>,
    pub parameters: Parameters,
    /// Whether it has a TEMPLATE. Those are in Go's language, which nibmul does not run.
    pub has_template: bool,
}

/// The PARAMETER lines. A negative number stands for "no limit", or for a random seed.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Parameters {
    temperature: Option<f32>,
    top_k: Option<Whole>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    seed: Option<Whole>,
    num_ctx: Option<Whole>,
    num_predict: Option<Whole>,
    stop: Option<Vec<String>>,
    repeat_last_n: Option<Whole>,
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// An integer, which Ollama also accepts as `40.0`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(from = "Number")]
struct Whole(i64);

impl From<Number> for Whole {
    fn from(number: Number) -> Self {
        Self(number.as_i64().unwrap_or(number.as_f64().unwrap_or_default() as i64))
    }
}

impl Parameters {
    pub(super) fn check(&self) -> Result<()> {
        self.sampling(&Sampling::default()).check()?;
        self.penalties(&Penalties::default()).check()
    }

    pub fn sampling(&self, default: &Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(default.temperature),
            top_k: self.top_k.map_or(default.top_k, |top_k| top_k.0.try_into().unwrap_or(0)),
            top_p: self.top_p.unwrap_or(default.top_p),
            min_p: self.min_p.unwrap_or(default.min_p),
            seed: self.seed.and_then(|seed| seed.0.try_into().ok()).or(default.seed),
        }
    }

    pub fn penalties(&self, default: &Penalties) -> Penalties {
        let last = self.repeat_last_n.map(|last| last.0.try_into().unwrap_or(usize::MAX));
        // Some Modelfiles turn it off with 0.
        let repeat = self.repeat_penalty.map(|penalty| if penalty == 0.0 { 1.0 } else { penalty });
        Penalties {
            last: last.unwrap_or(default.last),
            repeat: repeat.unwrap_or(default.repeat),
            presence: self.presence_penalty.unwrap_or(default.presence),
            frequency: self.frequency_penalty.unwrap_or(default.frequency),
        }
    }

    pub fn context(&self) -> Option<usize> {
        self.num_ctx?.0.try_into().ok().filter(|&tokens| tokens > 0)
    }

    pub fn max_tokens(&self) -> Option<usize> {
        self.num_predict?.0.try_into().ok().filter(|&tokens| tokens > 0)
    }

    pub fn stop(&self) -> Vec<String> {
        self.stop.iter().flatten().filter(|stop| !stop.is_empty()).cloned().collect()
    }

    /// A line that names the parameters which could change the answer and are not applied.
    pub fn warning(&self) -> Option<String> {
        let names = self.others.keys().map(String::as_str).filter(|name| !HARMLESS.contains(name));
        let names = excerpt(names.collect::<Vec<_>>().join(", "));
        (!names.is_empty())
            .then(|| format!("the Modelfile sets {names}, which nibmul does not apply"))
    }
}

impl Modelfile {
    /// The conversation before the user's first turn. A `system` message replaces the Modelfile's,
    /// and an empty one removes it.
    pub fn opening(&self, system: Option<&str>) -> Vec<Message> {
        let replaces = |text: &&str| !text.is_empty() || self.system.is_none();
        let first = system.or(self.system.as_deref()).filter(replaces).map(Message::system);
        first.into_iter().chain(self.messages.iter().cloned()).collect()
    }
}
