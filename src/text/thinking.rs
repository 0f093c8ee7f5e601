//! Asking a model for more reasoning, or for none.

use serde_json::Value;

use super::ReasoningFormat;

/// From least to most.
const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

/// The templates that do not read `enable_thinking`: a mark in the source, the variable that it
/// reads, and that one's JSON for off and for on.
const SWITCHES: [(&str, &str, [&str; 2]); 7] = [
    (" thinking is defined", "thinking", ["false", "true"]),
    (" thinking is undefined", "thinking", ["false", "true"]),
    ("elif thinking ", "thinking", ["false", "true"]),
    ("reasoning is not undefined", "reasoning", ["false", "true"]),
    ("disable_reasoning", "disable_reasoning", ["true", "false"]),
    ("thinking_budget ==", "thinking_budget", ["0", "-1"]),
    ("thinking_mode == \"enabled\"", "thinking_mode", [r#""disabled""#, r#""enabled""#]),
];

/// The levels of effort that a template knows. Some refuse any other, and some print it.
struct Scale {
    mark: &'static str,
    variable: &'static str,
    levels: &'static [&'static str],
    /// The levels that stand for off and for on, where the template has no other switch.
    off: Option<&'static str>,
    on: Option<&'static str>,
}

const USUAL: Scale =
    Scale { mark: "", variable: "reasoning_effort", levels: &EFFORTS, off: None, on: None };
const THREE: &[&str] = &["low", "medium", "high"];

/// The first whose mark is in the source applies.
const SCALES: [Scale; 7] = [
    Scale { mark: "<|channel|>", levels: THREE, off: Some("low"), ..USUAL },
    Scale { mark: "<|begin|>assistant", off: Some("low"), ..USUAL },
    Scale {
        mark: "'low', 'no_think'",
        levels: &["low", "high"],
        off: Some("no_think"),
        on: Some("high"),
        ..USUAL
    },
    // Its lower levels have tags of their own.
    Scale { mark: "<ifm|think>", levels: &["high"], ..USUAL },
    Scale {
        mark: "<|content_thinking|>",
        levels: &["minimal", "low", "medium", "high", "max"],
        off: Some("none"),
        ..USUAL
    },
    Scale {
        mark: "thinking_effort not in",
        variable: "thinking_effort",
        levels: &["low", "high", "max"],
        ..USUAL
    },
    Scale { mark: "reasoning_strength", variable: "reasoning_strength", levels: THREE, ..USUAL },
];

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
    pub fn set(self, variables: &mut Value, source: &str) {
        let is_on = self != Self::Off;
        variables["enable_thinking"] = is_on.into();
        for (mark, variable, values) in SWITCHES {
            let is_unset = variables.get(variable).is_none();
            if is_unset && source.contains(mark) && !source.contains("enable_thinking") {
                variables[variable] = values[usize::from(is_on)].parse().expect("it is JSON");
            }
        }
        let scale = SCALES.iter().find(|scale| source.contains(scale.mark)).unwrap_or(&USUAL);
        let level = match self {
            Self::Off => scale.off,
            Self::On => scale.on,
            Self::Effort(effort) => {
                let mut no_lower = EFFORTS.into_iter().skip_while(|&level| level != effort);
                no_lower.find(|level| scale.levels.contains(level)).or(scale.levels.last().copied())
            }
        };
        if let Some(level) = level {
            variables[scale.variable] = level.into();
        }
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
