//! An answer as a list of blocks, each of which opens, grows and closes before the next.
//!
//! Anthropic's content blocks and the Responses API's output items are both this.

use super::{call_id, random_id};
use crate::text::{Call, Parts};

#[derive(PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { name: String, id: String },
}

pub struct Block {
    pub kind: Kind,
    pub id: String,
    /// For a call, its arguments as JSON.
    pub text: String,
}

/// What happened to the block with this index.
pub enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    /// Whether the last one may still grow.
    is_open: bool,
}

impl Blocks {
    pub fn add(&mut self, Parts { reasoning, content, calls }: Parts) -> Vec<Change> {
        let calls = calls.into_iter().map(|Call { name, arguments, id }| {
            (Kind::Call { name, id: call_id(id) }, serde_json::Value::from(arguments).to_string())
        });
        let (parts, mut changes) = ([(Kind::Reasoning, reasoning), (Kind::Text, content)], vec![]);
        for (kind, text) in parts.into_iter().filter(|(_, text)| !text.is_empty()).chain(calls) {
            let is_call = matches!(kind, Kind::Call { .. });
            if !(self.is_open && self.all.last().is_some_and(|last| last.kind == kind)) {
                changes.extend(self.close());
                changes.push(Change::Opened(self.all.len()));
                self.all.push(Block { kind, id: random_id(), text: String::new() });
                self.is_open = true;
            }
            let index = self.all.len() - 1;
            self.all[index].text += &text;
            changes.push(Change::Grew(index, text));
            // A call comes whole, and an agent can run it as soon as it is closed.
            if is_call {
                changes.extend(self.close());
            }
        }
        changes
    }

    pub fn close(&mut self) -> Option<Change> {
        std::mem::take(&mut self.is_open).then(|| Change::Closed(self.all.len() - 1))
    }

    pub fn has_calls(&self) -> bool {
        self.all.iter().any(|block| matches!(block.kind, Kind::Call { .. }))
    }
}
