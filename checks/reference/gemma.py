"""One layer of Gemma 3, and one of Gemma 4 in any of its forms."""

import math

import blocks as b
import numpy as np
from blocks import Array, Model


def gemma3(m: Model, x: Array) -> Array:
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    q, k = b.rms_norm(m, q, "attn_q_norm"), b.rms_norm(m, k, "attn_k_norm")
    if m.layer % 6 == 5:
        radians, window = b.scaled_frequencies(m)[0], None
    else:
        radians, window = b.frequencies(m, 10_000), m.key("attention.sliding_window")
    heads = b.attend(m, b.rope(q, radians), b.rope(k, radians), v, b.causal(len(x), window))
    x = x + b.rms_norm(m, b.linear(m, heads, "attn_output"), "post_attention_norm")
    return x + b.rms_norm(m, b.glu(m, b.rms_norm(m, x, "ffn_norm"), b.gelu), "post_ffw_norm")


def gemma4_attention(m: Model, x: Array) -> Array:
    is_local = m.key("attention.sliding_window_pattern")[m.layer]
    size = m.key("attention.key_length_swa" if is_local else "attention.key_length")
    if is_local:
        radians = m.key("rope.freq_base_swa") ** (-np.arange(0, size, 2) / size)
    else:
        radians = b.scaled_frequencies(m)[0]

    def heads(stem: str) -> Array:
        return b.split_heads(b.linear(m, x, stem), size)

    if m.layer < m.key("block_count") - m.key("attention.shared_kv_layers"):
        k = b.rope(b.rms_norm(m, heads("attn_k"), "attn_k_norm"), radians)
        v = b.normalize(m, heads("attn_v" if m.has("attn_v.weight") else "attn_k"))
        m.kept[is_local] = k, v
    k, v = m.kept[is_local]
    q = b.rope(b.rms_norm(m, heads("attn_q"), "attn_q_norm"), radians)
    visible = b.causal(len(x), m.key("attention.sliding_window") if is_local else None)
    return b.linear(m, b.attend(m, q, k, v, visible, scale=1.0), "attn_output")


def per_layer_input(m: Model, size: int) -> Array:
    own, embeddings = slice(m.layer * size, (m.layer + 1) * size), m.kept["embeddings"]
    projected = embeddings @ m.tensors["per_layer_model_proj.weight"][own].T
    projected = b.normalize(m, projected / math.sqrt(embeddings.shape[1]))
    looked_up = m.tensors["per_layer_token_embd.weight"][m.tokens, own] * math.sqrt(size)
    total: Array = projected * m.tensors["per_layer_proj_norm.weight"] + looked_up
    return total / math.sqrt(2)


def gemma4(m: Model, x: Array) -> Array:
    y = gemma4_attention(m, b.rms_norm(m, x, "attn_norm"))
    x = x + b.rms_norm(m, y, "post_attention_norm")
    y = b.glu(m, b.rms_norm(m, x, "ffn_norm"), b.gelu)
    if m.has("ffn_gate_inp.weight"):
        routed = b.normalize(m, x) * m.tensor("ffn_gate_inp.scale") / math.sqrt(x.shape[1])
        normed = b.rms_norm(m, x, "pre_ffw_norm_2")
        sparse = b.experts(m, normed, b.route(m, routed, b.softmax), b.gelu)
        y = b.rms_norm(m, y, "post_ffw_norm_1") + b.rms_norm(m, sparse, "post_ffw_norm_2")
    x = x + b.rms_norm(m, y, "post_ffw_norm")
    if size := m.key("embedding_length_per_layer_input"):
        gated = b.gelu(b.linear(m, x, "inp_gate")) * per_layer_input(m, size)
        x = x + b.rms_norm(m, b.linear(m, gated, "proj"), "post_norm")
    return x * m.tensor("layer_output_scale.weight")
