//! `granite` and `granitemoe`: Llama, with multipliers on the embeddings, the attention scores,
//! the residual branches and the logits. The recorder applies those keys in every family.

use super::llama;
use crate::error::Result;
use crate::model::recorder::Recorder;
use crate::program::Value;

pub(super) fn forward(p: &mut Recorder<'_>) -> Result<Value> {
    // Despite its name, this is how a Granite file says that it has no RoPE.
    p.keys.expect("rope.scaling.finetuned", &[1.0])?;
    llama::forward(p)
}
