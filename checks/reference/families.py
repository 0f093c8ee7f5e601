"""Each family's forward pass in float64. `FAMILIES` has one layer of each."""

import math
from collections.abc import Callable

import blocks as b
import numpy as np
from blocks import Array, Model


def llama(m: Model, x: Array, adjacent: bool = True, qk_norm: bool = False) -> Array:
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    if qk_norm:
        q, k = b.rms_norm(m, q, "attn_q_norm"), b.rms_norm(m, k, "attn_k_norm")
    q, k = (b.rope(part, *b.scaled_frequencies(m), adjacent) for part in (q, k))
    scale: float = m.key("residual_scale", 1.0)
    x = x + scale * b.linear(m, b.attend(m, q, k, v), "attn_output")
    return x + scale * b.swiglu_or_moe(m, b.rms_norm(m, x, "ffn_norm"))


def qwen2(m: Model, x: Array) -> Array:
    return llama(m, x, adjacent=False)


def qwen3(m: Model, x: Array) -> Array:
    return llama(m, x, adjacent=False, qk_norm=True)


def gemma3(m: Model, x: Array) -> Array:
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    q, k = b.rms_norm(m, q, "attn_q_norm"), b.rms_norm(m, k, "attn_k_norm")
    if m.layer % 6 == 5:
        radians, window = b.scaled_frequencies(m)[0], None
    else:
        radians, window = b.frequencies(m, 10_000), m.key("attention.sliding_window")
    heads = b.attend(m, b.rope(q, radians), b.rope(k, radians), v, window)
    x = x + b.rms_norm(m, b.linear(m, heads, "attn_output"), "post_attention_norm")
    return x + b.rms_norm(m, b.glu(m, b.rms_norm(m, x, "ffn_norm"), b.gelu), "post_ffw_norm")


def smallthinker(m: Model, x: Array) -> Array:
    weights = b.route(m, x, b.softmax if m.key("expert_gating_func") == 1 else b.sigmoid)
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    window = m.key("attention.sliding_window")
    if window and m.layer % 4 == 0:
        window = None
    else:
        q, k = (b.rope(part, *b.scaled_frequencies(m)) for part in (q, k))
    x = x + b.linear(m, b.attend(m, q, k, v, window), "attn_output")
    return x + b.experts(m, b.rms_norm(m, x, "ffn_norm"), weights, b.relu)


def gated_attention(m: Model, x: Array) -> Array:
    queries_and_gates, k, v = b.qkv(m, x)
    q, gates = queries_and_gates[:, 0::2], queries_and_gates[:, 1::2].reshape(len(x), -1)
    q, k = b.rms_norm(m, q, "attn_q_norm"), b.rms_norm(m, k, "attn_k_norm")
    q, k = (b.rope(part, *b.scaled_frequencies(m)) for part in (q, k))
    return b.linear(m, b.attend(m, q, k, v) * b.sigmoid(gates), "attn_output")


def gated_delta_net(m: Model, x: Array) -> Array:
    size, key_heads = m.key("ssm.state_size"), m.key("ssm.group_count")
    taps = m.tensor("ssm_conv1d.weight")
    padded = np.pad(b.linear(m, x, "attn_qkv"), ((taps.shape[1] - 1, 0), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps.shape[1], axis=0)
    heads = b.split_heads(b.silu((windows * taps).sum(axis=-1)), size)
    q, k, v = np.split(heads, [key_heads, 2 * key_heads], axis=1)
    epsilon = m.key("attention.layer_norm_rms_epsilon")
    q, k = (part / np.sqrt((part**2).sum(axis=-1, keepdims=True) + epsilon) for part in (q, k))
    # llama.cpp's converter orders the value heads so that they cycle through the key heads.
    q, k = (np.tile(part, (1, v.shape[1] // key_heads, 1)) for part in (q, k))

    steps = np.logaddexp(0, b.linear(m, x, "ssm_alpha") + m.tensor("ssm_dt.bias"))
    decays, rates = np.exp(m.tensor("ssm_a") * steps), b.sigmoid(b.linear(m, x, "ssm_beta"))
    state, out = np.zeros((v.shape[1], size, size)), np.empty_like(v)
    for t in range(len(x)):
        state *= decays[t, :, None, None]
        error = v[t] - np.einsum("hvk,hk->hv", state, k[t])
        state += np.einsum("h,hv,hk->hvk", rates[t], error, k[t])
        out[t] = np.einsum("hvk,hk->hv", state, q[t]) / math.sqrt(size)
    normed = b.rms_norm(m, out, "ssm_norm").reshape(len(x), -1)
    return b.linear(m, normed * b.silu(b.linear(m, x, "attn_gate")), "ssm_out")


def qwen35(m: Model, x: Array) -> Array:
    mixer = gated_delta_net if m.has("ssm_a") else gated_attention
    x = x + mixer(m, b.rms_norm(m, x, "attn_norm"))
    normed = b.rms_norm(m, x, "post_attention_norm")
    if m.has("ffn_gate_inp_shexp.weight"):
        gate = b.sigmoid(b.linear(m, normed, "ffn_gate_inp_shexp"))
        x = x + gate * b.glu(m, normed, b.silu, "_shexp")
    return x + b.swiglu_or_moe(m, normed)


FAMILIES: dict[str, Callable[[Model, Array], Array]] = {
    "gemma3": gemma3,
    "granitemoe": llama,
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
    "smallthinker": smallthinker,
}


def logits(m: Model, tokens: list[int]) -> Array:
    table = m.tensors["token_embd.weight"]
    scale = math.sqrt(table.shape[1]) if m.architecture == "gemma3" else 1.0
    x: Array = table[tokens] * m.key("embedding_scale", scale)
    for layer in range(m.key("block_count")):
        m.layer = layer
        x = FAMILIES[m.architecture](m, x)
    m.layer = Model.NO_LAYER
    head = m.tensors.get("output.weight", table)
    divisor: float = m.key("logit_scale", 1.0)
    return b.rms_norm(m, x, "output_norm") @ head.T / divisor
