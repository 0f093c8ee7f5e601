"""Nemotron-H in float64."""

import blocks as b
import numpy as np
from blocks import Array, Model


def mamba(m: Model, x: Array) -> Array:
    inner, groups = m.key("ssm.inner_size"), m.key("ssm.group_count")
    heads = m.key("ssm.time_step_rank")
    z, channels, dt = np.split(b.linear(m, x, "ssm_in"), [inner, -heads], axis=-1)
    channels = b.convolve(channels, m.tensor("ssm_conv1d.weight"), 1, m.tensor("ssm_conv1d.bias"))
    inputs, both = np.split(channels, [inner], axis=-1)
    inputs = b.split_heads(inputs, inner // heads)
    both = b.split_heads(both, m.key("ssm.state_size")).repeat(heads // groups, axis=1)
    writes, reads = np.split(both, 2, axis=1)

    steps = np.logaddexp(0, dt + m.tensor("ssm_dt.bias"))
    state, out = np.zeros((*inputs.shape[1:], both.shape[2])), inputs * m.tensor("ssm_d")
    for t in range(len(x)):
        state *= np.exp(m.tensor("ssm_a").ravel() * steps[t])[:, None, None]
        state += np.einsum("h,hp,hn->hpn", steps[t], inputs[t], writes[t])
        out[t] += np.einsum("hpn,hn->hp", state, reads[t])
    gated = (out.reshape(z.shape) * b.silu(z)).reshape(len(x), groups, -1)
    normed = b.normalize(m, gated) * m.tensor("ssm_norm.weight")
    return b.linear(m, normed.reshape(z.shape), "ssm_out")


def feed_forward(m: Model, x: Array, suffix: str = "") -> Array:
    return b.linear(m, b.relu(b.linear(m, x, f"ffn_up{suffix}")) ** 2, f"ffn_down{suffix}")


def experts(m: Model, x: Array) -> Array:
    is_latent = m.has("ffn_latent_down.weight")
    inputs = b.linear(m, x, "ffn_latent_down") if is_latent else x
    total = np.zeros_like(inputs)
    for expert, weight in enumerate(b.route(m, x, b.sigmoid).T):
        hidden = b.relu(b.expert_linear(m, inputs, "up", expert)) ** 2
        total += weight[:, None] * b.expert_linear(m, hidden, "down", expert)
    routed = b.linear(m, total, "ffn_latent_up") if is_latent else total
    return routed + feed_forward(m, x, "_shexp")


def nemotron_h(m: Model, x: Array) -> Array:
    normed = b.rms_norm(m, x, "attn_norm")
    if m.has("ssm_in.weight"):
        return x + mamba(m, normed)
    if m.has("attn_q.weight"):
        return x + b.linear(m, b.attend(m, *b.qkv(m, normed)), "attn_output")
    return x + (experts if m.has("ffn_gate_inp.weight") else feed_forward)(m, normed)
