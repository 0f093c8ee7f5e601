"""GLM-5 and DeepSeek-V4 in float64. Their `streams` are [token, stream, dimension]."""

import math
from collections.abc import Callable

import blocks as b
import numpy as np
from blocks import Array, Mask, Model


def mixing_logits(m: Model, streams: Array, stem: str) -> Array:
    logits = b.linear(m, b.normalize(m, streams.reshape(len(streams), -1)), f"{stem}_fn")
    scales = m.tensor(f"{stem}_scale.weight")
    return logits * scales.repeat([4, 4, 16][: len(scales)]) + m.tensor(f"{stem}_base.weight")


def collapse(m: Model, streams: Array, stem: str) -> Array:
    weights = b.sigmoid(mixing_logits(m, streams, stem)[:, :4]) + m.key("hyper_connection.epsilon")
    mixed: Array = np.einsum("ts,tsd->td", weights, streams)
    return mixed


def connect(m: Model, streams: Array, kind: str, block: Callable[[Model, Array], Array]) -> Array:
    logits, epsilon = mixing_logits(m, streams, f"hc_{kind}"), m.key("hyper_connection.epsilon")
    matrix = b.softmax(logits[:, 8:].reshape(-1, 4, 4)) + epsilon
    for axis in ([2, 1] * m.key("hyper_connection.sinkhorn_iterations"))[1:]:
        matrix /= matrix.sum(axis=axis, keepdims=True) + epsilon
    y = block(m, b.rms_norm(m, collapse(m, streams, f"hc_{kind}"), f"{kind}_norm"))
    mixed: Array = np.einsum("tso,tsd->tod", matrix, streams)
    return mixed + 2 * b.sigmoid(logits[:, 4:8, None]) * y[:, None]


def clamped_glu(m: Model, x: Array, suffix: str = "") -> Array:
    limit = m.key("swiglu_clamp_shexp")
    gate, up = (b.linear(m, x, f"ffn_{part}{suffix}") for part in ("gate", "up"))
    hidden = b.silu(np.minimum(gate, limit)) * np.clip(up, -limit, limit)
    return b.linear(m, hidden, f"ffn_down{suffix}")


def clamped_experts(m: Model, x: Array, weights: Array) -> Array:
    limit = m.key("swiglu_clamp_exp")
    routed = b.experts(
        m, x, weights, lambda g: b.silu(np.minimum(g, limit)), lambda up: np.clip(up, -limit, limit)
    )
    return routed + clamped_glu(m, x, "_shexp")


def pool(m: Model, x: Array, values: Array, stem: str, overlaps: bool = False) -> Array:
    """One entry for each whole block of positions."""
    biases = m.tensor(f"{stem}_ape.weight")
    end = len(x) // len(biases) * len(biases)
    values = values[:end].reshape(-1, *biases.shape)
    gates = b.linear(m, x, f"{stem}_gate")[:end].reshape(values.shape) + biases

    def with_block_before(both: Array, before_first: float) -> Array:
        first, second = np.split(both, 2, axis=-1)
        delayed = np.concatenate([np.full_like(first[:1], before_first), first[:-1]])
        return np.concatenate([delayed, second], axis=1)

    if overlaps:
        values, gates = with_block_before(values, 0), with_block_before(gates, -np.inf)
    pooled: Array = np.einsum("bdp,bpd->bd", b.softmax(gates.swapaxes(1, 2)), values)
    return pooled


def dropped_blocks(m: Model, x: Array, q: Array, keys: Array, budget: int) -> Mask:
    """For each token, the whole blocks of four that the indexer passes over."""
    products = b.relu(np.einsum("thd,bd->thb", q, keys))
    scores = np.einsum("th,thb->tb", b.linear(m, x, "indexer.proj"), products)
    dropped = np.zeros(scores.shape, bool)
    for token in range(len(x)):
        dropped[token, np.argsort(-scores[token, : (token + 1) // 4], kind="stable")[budget:]] = True
    return dropped


def low_rank_queries(m: Model, x: Array, stem: str, size: int) -> Array:
    low_rank = b.rms_norm(m, b.linear(m, x, "attn_q_a"), "attn_q_a_norm")
    return b.split_heads(b.linear(m, low_rank, stem), size)


def delta_attention(m: Model, x: Array) -> Array:
    size = m.key("kda.head_dim")
    q, k, v = (
        b.convolve(b.linear(m, x, f"attn_{part}"), m.tensor(f"ssm_conv1d_{part}.weight")[:, 0])
        for part in "qkv"
    )
    q, k, v = (b.split_heads(part, size) for part in (q, k, v))
    q, k = (part / np.sqrt((part**2).sum(axis=-1, keepdims=True) + 1e-6) for part in (q, k))
    forget, gate = (b.linear(m, b.linear(m, x, f"ssm_{it}_a"), f"ssm_{it}_b") for it in "fg")
    logits = -m.tensor("ssm_a")[:, None] * b.split_heads(forget + m.tensor("ssm_dt.bias"), size)
    decays = np.exp(m.key("kda.gate_lower_bound") * b.sigmoid(logits))
    rates = b.sigmoid(b.linear(m, x, "ssm_beta"))

    state, out = np.zeros((v.shape[1], size, size)), np.empty_like(v)
    for t in range(len(x)):
        state *= decays[t, :, None, :]
        error = v[t] - np.einsum("hvk,hk->hv", state, k[t])
        state += np.einsum("h,hv,hk->hvk", rates[t], error, k[t])
        out[t] = np.einsum("hvk,hk->hv", state, q[t]) / math.sqrt(size)
    normed = b.rms_norm(m, out, "ssm_norm").reshape(len(x), -1)
    return b.linear(m, normed * b.sigmoid(gate), "attn_output")


def sparse_attention(m: Model, x: Array) -> Array:
    if m.key("attention.indexer.types")[m.layer]:
        key = b.linear(m, x, "indexer.attn_k")
        key = (key - key.mean(-1, keepdims=True)) / np.sqrt(key.var(-1, keepdims=True) + 1e-6)
        key = key * m.tensor("indexer.k_norm.weight") + m.tensor("indexer.k_norm.bias")
        q = low_rank_queries(m, x, "indexer.attn_q_b", key.shape[1])
        budget = m.key("attention.indexer.top_k") // 4
        m.kept["dropped"] = dropped_blocks(m, x, q, pool(m, x, key, "indexer_compressor"), budget)
    visible, dropped = b.causal(len(x)), m.kept["dropped"].repeat(4, axis=1)
    visible[:, : dropped.shape[1]] &= ~dropped

    q = low_rank_queries(m, x, "attn_q_b", m.key("attention.key_length_mla"))
    latent = b.rms_norm(m, b.linear(m, x, "attn_kv_a_mqa"), "attn_kv_a_norm")
    k = np.einsum("tr,hrd->thd", latent, m.tensor("attn_k_b.weight"))
    v = np.einsum("tr,hdr->thd", latent, m.tensor("attn_v_b.weight"))
    return b.linear(m, b.attend(m, q, k, v, visible), "attn_output")


def glm5_next(m: Model, streams: Array) -> Array:
    def feed_forward(m: Model, x: Array) -> Array:
        if not m.has("ffn_gate_inp.weight"):
            return clamped_glu(m, x)
        return clamped_experts(m, x, b.route(m, x, b.sigmoid))

    streams = connect(m, streams, "attn", delta_attention if m.has("ssm_a") else sparse_attention)
    return connect(m, streams, "ffn", feed_forward)


def turn(m: Model, x: Array, step: int = 1) -> Array:
    """RoPE on the last dimensions of each head, for positions that are `step` apart."""
    radians = b.frequencies(m, m.key("rope.freq_base"))
    if m.key("attention.compress_ratios")[m.layer]:
        radians = b.scaled_frequencies(m, m.key("attention.compress_rope_freq_base"))[0]
    kept, turning = np.split(x, [-2 * len(radians)], axis=-1)
    return np.concatenate([kept, b.rope(turning, step * radians, adjacent=True)], axis=-1)


def compressed(m: Model, x: Array, stem: str, ratio: int) -> Array:
    entries = pool(m, x, b.linear(m, x, f"{stem}_kv"), stem, overlaps=ratio == 4)
    return turn(m, b.rms_norm(m, entries, f"{stem}_norm")[:, None], ratio)


def compressed_attention(m: Model, x: Array) -> Array:
    q = turn(m, b.normalize(m, low_rank_queries(m, x, "attn_q_b", b.head_size(m))))
    kv = turn(m, b.rms_norm(m, b.linear(m, x, "attn_kv"), "attn_kv_a_norm")[:, None])
    visible = b.causal(len(x), m.key("attention.sliding_window"))
    if ratio := m.key("attention.compress_ratios")[m.layer]:
        entries = compressed(m, x, "attn_compressor", ratio)
        seen = np.arange(len(entries)) < (np.arange(len(x))[:, None] + 1) // ratio
        if ratio == 4:
            keys = compressed(m, x, "indexer_compressor", ratio)[:, 0]
            queries = turn(m, low_rank_queries(m, x, "indexer.attn_q_b", keys.shape[1]))
            seen &= ~dropped_blocks(m, x, queries, keys, m.key("attention.indexer.top_k"))
        kv, visible = np.concatenate([kv, entries]), np.concatenate([visible, seen], axis=1)

    heads = turn(m, b.attend(m, q, kv, kv, visible).reshape(q.shape), -1)
    groups = heads.reshape(len(x), m.key("attention.output_group_count"), -1)
    stack = m.tensor("attn_output_a.weight").reshape(groups.shape[1], -1, groups.shape[2])
    return b.linear(m, np.einsum("tgd,grd->tgr", groups, stack).reshape(len(x), -1), "attn_output_b")


def deepseek4(m: Model, streams: Array) -> Array:
    def gating(logits: Array) -> Array:
        roots: Array = np.sqrt(np.logaddexp(0, logits))
        return roots

    def feed_forward(m: Model, x: Array) -> Array:
        if not m.has("ffn_gate_tid2eid.weight"):
            return clamped_experts(m, x, b.route(m, x, gating))
        named = m.tensor("ffn_gate_tid2eid.weight")[m.tokens]
        counts = (named[..., None] == np.arange(m.key("expert_count"))).sum(axis=1)
        weights = counts * gating(b.linear(m, x, "ffn_gate_inp"))
        weights *= m.key("expert_weights_scale") / weights.sum(axis=-1, keepdims=True)
        return clamped_experts(m, x, weights)

    return connect(m, connect(m, streams, "attn", compressed_attention), "ffn", feed_forward)
