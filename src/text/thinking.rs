//! Asking a model for more reasoning, or for none.

use serde_json::{Map, Value};

use super::ReasoningFormat;

/// From least to most.
const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Thinking {
    Off,
    On,
    /// On, at a level that most templates ignore.
    Effort(&'static str),
}

impl Thinking {
    /// From one of OpenAI's levels of `reasoning_effort`.
    pub fn of_level(level: &str) -> Option<Self> {
        let effort = EFFORTS.into_iter().find(|&effort| effort == level);
        effort.map(Self::Effort).or((level == "none").then_some(Self::Off))
    }

    /// Sets the variables that the template with this `source` reads.
    pub fn set(self, variables: &mut Map<String, Value>, source: &str, format: &ReasoningFormat) {
        variables.insert("enable_thinking".into(), (self != Self::Off).into());
        // DeepSeek's and Kimi's own templates have another name for the switch.
        if source.contains(" thinking is defined") && !source.contains("enable_thinking") {
            variables.entry("thinking").or_insert((self != Self::Off).into());
        }
        // Harmony prints the level in the prompt, and its models know only three.
        let effort = match (self, format.header.is_some()) {
            (Self::Off | Self::Effort("minimal"), true) => "low",
            (Self::Effort("xhigh" | "max"), true) => "high",
            (Self::Effort(effort), _) => effort,
            _ => return,
        };
        variables.insert("reasoning_effort".into(), effort.into());
    }
}

/// Makes the answer to `prompt` begin after the reasoning, if the template has not done so.
pub fn skip_reasoning(prompt: &mut String, format: &ReasoningFormat) {
    if format.is_opened_by(prompt) {
        // The model expects line breaks after the reasoning if there is one before.
        let gap = if prompt.ends_with('\n') && format.is_think() { "\n\n" } else { "" };
        prompt.extend([format.close, gap]);
    } else if !format.is_closed_by(prompt) {
        *prompt += format.empty;
    }
}
