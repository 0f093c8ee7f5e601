//! The arguments that say how a model answers.

use clap::{Args, ValueEnum};

use crate::error::Result;
use crate::generate::{Penalties, Sampling};
use crate::hub::Modelfile;
use crate::text::{Message, Thinking};

#[derive(Args)]
pub struct Persona {
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Whether a reasoning model thinks first, or how hard [default: as its template says]
    #[arg(long)]
    think: Option<Think>,
}

impl Persona {
    /// The conversation before the user's first turn.
    pub fn opening(&self, modelfile: &Modelfile) -> Vec<Message> {
        modelfile.opening(self.system.as_deref())
    }

    pub fn thinking(&self) -> Option<Thinking> {
        self.think.map(Thinking::from)
    }
}

#[derive(Args)]
pub struct SamplingFlags {
    /// The temperature; 0 is greedy [default: the model's, or 0.8]
    #[arg(long, value_name = "T", value_parser = temperature)]
    temp: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities sum to this [default: the model's, or 0.95]
    #[arg(long, value_name = "P", value_parser = probability)]
    top_p: Option<f32>,
    /// Drop tokens less likely than this share of the best [default: the model's, or 0.05]
    #[arg(long, value_name = "P", value_parser = probability)]
    min_p: Option<f32>,
    /// The same seed gives the same answer [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// Divides the logits of recent tokens; 1 is off [default: the model's, or 1]
    #[arg(long, value_name = "N")]
    repeat_penalty: Option<f32>,
    /// The recent tokens that the penalties count; -1 is all [default: the model's, or 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    repeat_last_n: Option<i64>,
    /// Taken from the logit of each recent token [default: the model's, or 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// The same, once for each time that it came [default: the model's, or 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
}

impl SamplingFlags {
    /// These flags, then the Modelfile, and then the GGUF's own `default`.
    pub fn over(&self, modelfile: &Modelfile, default: &Sampling) -> Sampling {
        let default = modelfile.parameters.sampling(default);
        Sampling {
            temperature: self.temp.unwrap_or(default.temperature),
            top_k: self.top_k.unwrap_or(default.top_k),
            top_p: self.top_p.unwrap_or(default.top_p),
            min_p: self.min_p.unwrap_or(default.min_p),
            seed: self.seed.or(default.seed),
        }
    }

    /// The same for the penalties.
    pub fn penalties(&self, modelfile: &Modelfile, default: &Penalties) -> Result<Penalties> {
        let default = modelfile.parameters.penalties(default);
        let last = self.repeat_last_n.map(|last| last.try_into().unwrap_or(usize::MAX));
        let penalties = Penalties {
            last: last.unwrap_or(default.last),
            repeat: self.repeat_penalty.unwrap_or(default.repeat),
            presence: self.presence_penalty.unwrap_or(default.presence),
            frequency: self.frequency_penalty.unwrap_or(default.frequency),
        };
        penalties.check().map(|()| penalties)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Think {
    On,
    Off,
    Low,
    Medium,
    High,
}

impl From<Think> for Thinking {
    fn from(think: Think) -> Self {
        match think {
            Think::On => Self::On,
            Think::Off => Self::Off,
            Think::Low => Self::Effort("low"),
            Think::Medium => Self::Effort("medium"),
            Think::High => Self::Effort("high"),
        }
    }
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..f32::INFINITY).contains(value))
        .ok_or("expected 0 or more")
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("expected a number from 0 to 1")
}
