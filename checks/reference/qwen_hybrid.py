"""One layer of each of Qwen's models that mix delta nets with attention."""

import math

import blocks as b
import numpy as np
from blocks import Array, Mask, Model


def gated_attention(m: Model, x: Array) -> Array:
    queries_and_gates, k, v = b.qkv(m, x)
    q, gates = queries_and_gates[:, 0::2], queries_and_gates[:, 1::2].reshape(len(x), -1)
    q, k = b.rms_norm(m, q, "attn_q_norm"), b.rms_norm(m, k, "attn_k_norm")
    q, k = (b.rope(part, *b.scaled_frequencies(m)) for part in (q, k))
    visible = indexed_positions(m, x) if m.has("indexer.q_proj.weight") else None
    return b.linear(m, b.attend(m, q, k, v, visible) * b.sigmoid(gates), "attn_output")


def indexed_positions(m: Model, x: Array) -> Mask:
    """A token sees the whole blocks with the best pooled keys, and the unfinished block."""
    size, block = m.key("attention.indexer.key_length"), m.key("attention.compress_ratios")[m.layer]
    radians = b.scaled_frequencies(m)[0]
    q = b.split_heads(b.linear(m, x, "indexer.q_proj"), size)
    q = b.rope(b.rms_norm(m, q, "indexer.q_norm"), radians)
    keys = b.linear(m, x, "indexer.k_proj")[: len(x) // block * block]
    pooled = b.rms_norm(m, keys.reshape(-1, block, size).mean(axis=1), "indexer.k_norm")
    pooled = b.rope(pooled[:, None], radians * block)[:, 0]
    scores = b.relu(np.einsum("thd,bd->thb", q, pooled)).sum(axis=1)

    visible, budget = b.causal(len(x)), m.key("attention.indexer.top_k") // block
    for token in range(len(x)):
        for dropped in np.argsort(-scores[token, : (token + 1) // block], kind="stable")[budget:]:
            visible[token, dropped * block : (dropped + 1) * block] = False
    return visible


def gated_delta_net(m: Model, x: Array) -> Array:
    size, key_heads = m.key("ssm.state_size"), m.key("ssm.group_count")
    channels = b.convolve(b.linear(m, x, "attn_qkv"), m.tensor("ssm_conv1d.weight"))
    q, k, v = np.split(b.split_heads(channels, size), [key_heads, 2 * key_heads], axis=1)
    epsilon = m.key("attention.layer_norm_rms_epsilon")
    q, k = (part / np.sqrt((part**2).sum(axis=-1, keepdims=True) + epsilon) for part in (q, k))
    sharing = v.shape[1] // key_heads
    if m.has("ssm_ba.weight"):
        # Qwen3-Next keeps each key head's value heads together, and their betas before their alphas.
        q, k = (part.repeat(sharing, axis=1) for part in (q, k))
        both = b.linear(m, x, "ssm_ba").reshape(len(x), key_heads, 2, sharing)
        beta, alpha = (both[:, :, which].reshape(len(x), -1) for which in (0, 1))
    else:
        # llama.cpp's converter orders the value heads so that they cycle through the key heads.
        q, k = (np.tile(part, (1, sharing, 1)) for part in (q, k))
        beta, alpha = b.linear(m, x, "ssm_beta"), b.linear(m, x, "ssm_alpha")

    steps = np.logaddexp(0, alpha + m.tensor("ssm_dt.bias"))
    decays, rates = np.exp(m.tensor("ssm_a") * steps), b.sigmoid(beta)
    state, out = np.zeros((v.shape[1], size, size)), np.empty_like(v)
    for t in range(len(x)):
        state *= decays[t, :, None, None]
        error = v[t] - np.einsum("hvk,hk->hv", state, k[t])
        state += np.einsum("h,hv,hk->hvk", rates[t], error, k[t])
        out[t] = np.einsum("hvk,hk->hv", state, q[t]) / math.sqrt(size)
    normed = b.rms_norm(m, out, "ssm_norm").reshape(len(x), -1)
    activation = b.sigmoid if m.architecture == "qwen4exp" else b.silu
    return b.linear(m, normed * activation(b.linear(m, x, "attn_gate")), "ssm_out")


def mixer(m: Model, x: Array) -> Array:
    return gated_delta_net(m, x) if m.has("ssm_a") else gated_attention(m, x)


def feed_forward(m: Model, x: Array) -> Array:
    y = b.swiglu_or_moe(m, x)
    if m.has("ffn_gate_inp_shexp.weight"):
        y = y + b.sigmoid(b.linear(m, x, "ffn_gate_inp_shexp")) * b.glu(m, x, b.silu, "_shexp")
    return y


def qwen35(m: Model, x: Array) -> Array:
    x = x + mixer(m, b.rms_norm(m, x, "attn_norm"))
    return x + feed_forward(m, b.rms_norm(m, x, "post_attention_norm"))


def norm_streams(m: Model, streams: Array, stem: str) -> Array:
    """`streams` is [token, stream, dimension]."""
    return b.normalize(m, streams) * m.tensor(f"{stem}.weight").reshape(streams.shape[1:])


def project_streams(m: Model, streams: Array, stem: str, part: str) -> Array:
    normed = norm_streams(m, streams, f"{stem}_norm").reshape(len(streams), -1)
    count: int = streams.shape[1]
    return b.linear(m, normed, f"{stem}_{part}") / count


def mix_streams(m: Model, streams: Array, stem: str) -> Array:
    gates = b.linear(m, b.silu(project_streams(m, streams, stem, "down")), f"{stem}_up")
    gated = norm_streams(m, streams, f"{stem}_norm") * b.sigmoid(gates.reshape(streams.shape))
    mean: Array = gated.mean(axis=1)
    return mean


def ngram_embeddings(m: Model) -> Array:
    end, multipliers = m.key("ple.eos_token_id"), m.key("ple.layer_multipliers")
    heads = list(zip(m.key("ple.head_offsets"), m.key("ple.head_vocab_sizes"), strict=True))
    rows, before = [], [end] * (len(multipliers) - 1)
    for token in m.tokens:
        for head, (offset, size) in enumerate(heads):
            mixed, n = 0, 2 + head // m.key("ple.heads_per_ngram")
            for member, multiplier in zip([token, *before][:n], multipliers, strict=False):
                mixed ^= member * multiplier
            rows.append(offset + mixed % size)
        before = [end] * len(before) if token == end else [token, *before[:-1]]
    return m.tensors["per_layer_token_embd.weight"][rows].reshape(len(m.tokens), -1)


def ngram_layer(m: Model, streams: Array) -> Array:
    embeddings = ngram_embeddings(m)
    key = norm_streams(m, b.linear(m, embeddings, "ple_key").reshape(streams.shape), "ple_norm_key")
    query = norm_streams(m, streams, "ple_norm_query")
    score = (key * query).sum(axis=-1, keepdims=True) / math.sqrt(streams.shape[2])
    gate = b.sigmoid(np.sign(score) * np.sqrt(np.maximum(abs(score), 1e-6)))
    gated = gate * b.linear(m, embeddings, "ple_value")[:, None]
    normed = norm_streams(m, gated, "ple_norm_conv").reshape(len(streams), -1)
    convolved = b.convolve(normed, m.tensor("ple_conv1d.weight"), m.key("ple.ngram_size"))
    return gated + convolved.reshape(streams.shape)


def qwen4exp(m: Model, streams: Array) -> Array:
    if m.layer in m.key("ple.layers"):
        streams = streams + ngram_layer(m, streams)
    for stem, block in (("hc_attn", mixer), ("hc_ffn", feed_forward)):
        weights = 2 * b.sigmoid(project_streams(m, streams, stem, "inject"))
        streams = streams + weights[..., None] * block(m, mix_streams(m, streams, stem))[:, None]
    return streams
