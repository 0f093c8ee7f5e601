//! Recording gated feed-forward networks and mixtures of experts from the usual keys and tensors.

use nibmul_kernels::Activation;

use super::recorder::Recorder;
use crate::error::{Result, fail};
use crate::program::{Gating, Routing, Value};

impl Recorder<'_> {
    /// `ffn_down(activation(ffn_gate(x)) * ffn_up(x))`: SwiGLU with SiLU, and GeGLU with GELU.
    pub fn glu(&mut self, x: Value, activation: Activation) -> Result<Value> {
        self.glu_named(x, activation, "", self.size("feed_forward_length")?)
    }

    /// The same for the expert that every token uses, whose tensors' names end in `_shexp`.
    pub fn shared_expert(&mut self, x: Value, activation: Activation) -> Result<Value> {
        self.glu_named(x, activation, "_shexp", self.size("expert_shared_feed_forward_length")?)
    }

    fn glu_named(
        &mut self,
        x: Value,
        activation: Activation,
        suffix: &str,
        hidden: usize,
    ) -> Result<Value> {
        let gate = self.linear(x, &format!("ffn_gate{suffix}"), hidden)?;
        let up = self.linear(x, &format!("ffn_up{suffix}"), hidden)?;
        let gated = self.ops.gate(activation, gate, up);
        self.linear(gated, &format!("ffn_down{suffix}"), x.width)
    }

    /// Whether this layer has a router that nothing has used yet, and so a mixture of experts.
    pub fn has_router(&self) -> bool {
        self.has("ffn_gate_inp.weight")
    }

    /// Chooses each token's top `expert_used_count` experts by the router `ffn_gate_inp`.
    pub fn route(&mut self, x: Value, gating: Gating) -> Result<Routing> {
        let (count, used) = (self.size("expert_count")?, self.size("expert_used_count")?);
        let logits = self.linear(x, "ffn_gate_inp", count)?;
        if used > count {
            fail!(InvalidModel, "the model uses {used} experts for a token but has only {count}");
        }
        // GGUF numbers softmax 1 and sigmoid 2. A file that leaves the choice to its family says 0.
        let code = if gating == Gating::Softmax { 1.0 } else { 2.0 };
        self.keys.expect("expert_gating_func", &[0.0, code])?;
        Ok(self.ops.route(logits, used, gating))
    }

    /// The weighted sum of the chosen `ffn_*_exps` experts of `x`, added to any `shared` output.
    pub fn experts(
        &mut self,
        x: Value,
        routing: Routing,
        activation: Activation,
        shared: Option<Value>,
    ) -> Result<Value> {
        let hidden = match self.optional_size("expert_feed_forward_length")? {
            Some(hidden) => hidden,
            None => self.size("feed_forward_length")?,
        };
        let (ffn, count) = (self.full_name("ffn"), self.size("expert_count")?);
        let stem = |part: &str| format!("{ffn}_{part}_exps");
        let weights = self.catalog.expert_weights(stem, x.width, hidden, count)?;
        Ok(self.ops.experts(x, routing, (weights, activation), shared))
    }

    /// SwiGLU: softmax-routed experts if the layer has a router, and one dense network otherwise.
    pub fn swiglu_or_moe(&mut self, x: Value) -> Result<Value> {
        if !self.has_router() {
            return self.glu(x, Activation::Silu);
        }
        let routing = self.route(x, Gating::Softmax)?;
        self.experts(x, routing, Activation::Silu, None)
    }
}
