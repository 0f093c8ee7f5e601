//! Recording gated feed-forward networks and mixtures of experts from the usual keys and tensors.

use nibmul_kernels::Activation;

use super::recorder::Recorder;
use crate::error::{Result, fail};
use crate::program::{Balance, Gating, Router, Routing, Value};
use crate::weights::{Dense, ExpertWeights};

impl Recorder<'_> {
    /// `ffn_down(activation(ffn_gate(x)) * ffn_up(x))`: SwiGLU with SiLU, and GeGLU with GELU.
    pub fn glu(&mut self, x: Value, activation: Activation) -> Result<Value> {
        self.glu_named(x, activation, "", self.size("feed_forward_length")?)
    }

    /// The same for the expert that every token uses, whose tensors' names end in `_shexp`.
    pub fn shared_expert(&mut self, x: Value, activation: Activation) -> Result<Value> {
        let hidden = match self.optional_size("expert_shared_feed_forward_length")? {
            Some(hidden) => hidden,
            // Several shared experts are stored as one wide one.
            None => self.size("expert_shared_count")? * self.expert_hidden()?,
        };
        self.glu_named(x, activation, "_shexp", hidden)
    }

    fn glu_named(
        &mut self,
        x: Value,
        activation: Activation,
        suffix: &str,
        hidden: usize,
    ) -> Result<Value> {
        let limits = self.swiglu_limits("swiglu_clamp_shexp")?;
        let mut project = |part: &str, limits| -> Result<Value> {
            let stem = self.full_name(&format!("ffn_{part}{suffix}"));
            let [found] = self.catalog.find(&stem, x.width, [hidden])?;
            Ok(self.ops.linear(x, Dense { limits, ..self.catalog.add_dense(found) }))
        };
        let (gate, up) = (project("gate", limits[0])?, project("up", limits[1])?);
        let gated = self.ops.gate(activation, gate, up);
        self.linear(gated, &format!("ffn_down{suffix}"), x.width)
    }

    /// Whether this layer has a router that nothing has used yet, and so a mixture of experts.
    pub fn has_router(&self) -> bool {
        self.has("ffn_gate_inp.weight")
    }

    /// Chooses each token's top `expert_used_count` experts by the router `ffn_gate_inp`.
    pub fn route(&mut self, x: Value, router: impl Into<Router>) -> Result<Routing> {
        self.route_by_counts(x, None, router.into())
    }

    /// The same, unless the `counts` of a table choose, and the router only weighs.
    pub fn route_by_counts(
        &mut self,
        x: Value,
        counts: Option<Value>,
        router: Router,
    ) -> Result<Routing> {
        let (count, used) = (self.size("expert_count")?, self.size("expert_used_count")?);
        let logits = self.linear(x, "ffn_gate_inp", count)?;
        if used > count {
            fail!(InvalidModel, "the model uses {used} experts for a token but has only {count}");
        }
        // These are GGUF's numbers. A file that leaves the choice to its family says 0.
        let code = match router.gating {
            Gating::Softmax => 1.0,
            Gating::Sigmoid => 2.0,
            Gating::SqrtSoftplus => 4.0,
        };
        self.keys.expect("expert_gating_func", &[0.0, code])?;
        Ok(self.ops.route(logits, counts, used, router))
    }

    /// The router of DeepSeek-V3 and its followers: sigmoid weights that sum to
    /// `expert_weights_scale`, and a choice that `exp_probs_b` balances, perhaps in groups.
    pub fn balanced_router(&mut self) -> Result<Router> {
        let (count, used) = (self.size("expert_count")?, self.size("expert_used_count")?);
        let (groups, groups_used) = match self.optional_size("expert_group_count")? {
            Some(groups @ 2..) => (groups, self.size("expert_group_used_count")?),
            // DeepSeek-V3 and R1 were converted before there were such keys. Their sizes tell them.
            None if self.keys.architecture == "deepseek2"
                && (count, self.layer_count) == (256, 61) =>
            {
                (8, 4)
            }
            _ => (1, 1),
        };
        let (group_len, is_even) = (count / groups, count.is_multiple_of(groups));
        if groups > 1
            && (!is_even || group_len < 2 || groups_used > groups || groups_used * group_len < used)
        {
            fail!(
                InvalidModel,
                "the model cannot choose {used} of {count} experts from {groups_used} of {groups} groups"
            );
        }
        Ok(Router {
            balance: Some(Balance {
                bias: self.vector("exp_probs_b.bias", &[count])?,
                groups,
                groups_used,
            }),
            weight_sum: self.keys.factor("expert_weights_scale", 1.0)?,
            ..Gating::Sigmoid.into()
        })
    }

    /// The converter leaves this key out when it is false, as it is for DeepSeek-V2.
    pub fn require_normalized_weights(&self) -> Result<()> {
        match self.keys.optional_flag("expert_weights_norm", self.layer)? {
            Some(true) => Ok(()),
            _ => self.keys.unsupported("expert_weights_norm", false),
        }
    }

    fn expert_hidden(&self) -> Result<usize> {
        match self.optional_size("expert_feed_forward_length")? {
            Some(hidden) => Ok(hidden),
            None => self.size("feed_forward_length"),
        }
    }

    /// The weighted sum of the chosen `ffn_*_exps` experts of `x`, added to any `shared` output.
    pub fn experts(
        &mut self,
        x: Value,
        routing: Routing,
        activation: Activation,
        shared: Option<Value>,
    ) -> Result<Value> {
        let mut weights = self.expert_weights(x.width, true)?;
        [weights.gate.limits, weights.up.limits] = self.swiglu_limits("swiglu_clamp_exp")?;
        Ok(self.ops.experts(x, routing, (weights, activation), shared))
    }

    /// This layer's `ffn_*_exps`, for inputs of `width`.
    pub fn expert_weights(&mut self, width: usize, gated: bool) -> Result<ExpertWeights> {
        let (shape, ffn) =
            ([width, self.expert_hidden()?, self.size("expert_count")?], self.full_name("ffn"));
        self.catalog.expert_weights(|part| format!("{ffn}_{part}_exps"), shape, gated)
    }

    /// The limits of the gate and of the up projection. The routed experts' serve if `key` is absent.
    fn swiglu_limits(&self, key: &str) -> Result<[Option<[f32; 2]>; 2]> {
        if !self.clamps_swiglu {
            return Ok([None; 2]);
        }
        let key = if self.keys.metadata.value(&self.keys.name(key)).is_some() {
            key
        } else {
            "swiglu_clamp_exp"
        };
        let limit = self.keys.optional_factor(key, self.layer)?;
        Ok([limit.map(|limit| [f32::NEG_INFINITY, limit]), limit.map(|limit| [-limit, limit])])
    }

    /// SwiGLU: softmax-routed experts if the layer has a router, and one dense network otherwise.
    pub fn swiglu_or_moe(&mut self, x: Value) -> Result<Value> {
        if !self.has_router() {
            return self.glu(x, Activation::Silu);
        }
        let routing = self.route(x, Gating::Softmax)?;
        self.experts(x, routing, Activation::Silu, None)
    }

    /// DeepSeekMoE: a few dense layers, and then balanced experts beside any shared one.
    pub fn deepseek_moe(&mut self, x: Value) -> Result<Value> {
        if self.layer < self.optional_size("leading_dense_block_count")?.unwrap_or(0) {
            return self.glu(x, Activation::Silu);
        }
        self.require_normalized_weights()?;
        // Early GLM-4.7-Flash files do not name their gating, so the bias is what tells.
        let router = match self.has("exp_probs_b.bias") {
            true => self.balanced_router()?,
            false => Gating::Softmax.into(),
        };
        let routing = self.route(x, router)?;
        let has_shared = self.has("ffn_up_shexp.weight");
        let shared = has_shared.then(|| self.shared_expert(x, Activation::Silu)).transpose()?;
        self.experts(x, routing, Activation::Silu, shared)
    }

    /// Softmax-routed SwiGLU experts beside a shared one that has a gate, as in Qwen3-Next.
    pub fn moe_with_gated_shared_expert(&mut self, x: Value) -> Result<Value> {
        let routing = self.route(x, Gating::Softmax)?;
        let gate = self.linear(x, "ffn_gate_inp_shexp", 1)?;
        let shared = self.shared_expert(x, Activation::Silu)?;
        let shared = self.ops.gate_tokens(gate, shared);
        self.experts(x, routing, Activation::Silu, Some(shared))
    }
}
