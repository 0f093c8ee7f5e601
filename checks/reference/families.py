"""Each family's forward pass in float64. `FAMILIES` has one layer of each."""

import math
from collections.abc import Callable

import blocks as b
import gemma
import hyper_connected
import nemotron
import numpy as np
import qwen_hybrid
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


def smallthinker(m: Model, x: Array) -> Array:
    weights = b.route(m, x, b.softmax if m.key("expert_gating_func") == 1 else b.sigmoid)
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    window = m.key("attention.sliding_window")
    if window and m.layer % 4 == 0:
        window = None
    else:
        q, k = (b.rope(part, *b.scaled_frequencies(m)) for part in (q, k))
    x = x + b.linear(m, b.attend(m, q, k, v, b.causal(len(x), window)), "attn_output")
    return x + b.experts(m, b.rms_norm(m, x, "ffn_norm"), weights, b.relu)


def gpt_oss(m: Model, x: Array) -> Array:
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    q, k = (b.rope(part, *b.scaled_frequencies(m)) for part in (q, k))
    window = m.key("attention.sliding_window") if m.layer % 2 == 0 else None
    x = x + b.linear(m, b.attend(m, q, k, v, b.causal(len(x), window)), "attn_output")

    def of_gate(gate: Array) -> Array:
        return np.minimum(gate, 7) * b.sigmoid(1.702 * np.minimum(gate, 7))

    normed = b.rms_norm(m, x, "post_attention_norm")
    weights = b.route(m, normed, b.softmax)
    return x + b.experts(m, normed, weights, of_gate, lambda up: np.clip(up, -7, 7) + 1)


def deepseek_moe(m: Model, x: Array) -> Array:
    if m.layer < m.key("leading_dense_block_count"):
        return b.glu(m, x, b.silu)
    return b.experts(m, x, b.route(m, x, b.sigmoid), b.silu) + b.glu(m, x, b.silu, "_shexp")


def glm4moe(m: Model, x: Array) -> Array:
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    q, k = b.rms_norm(m, q, "attn_q_norm"), b.rms_norm(m, k, "attn_k_norm")
    q, k = (b.rope(part, *b.scaled_frequencies(m)) for part in (q, k))
    x = x + b.linear(m, b.attend(m, q, k, v), "attn_output")
    return x + deepseek_moe(m, b.rms_norm(m, x, "post_attention_norm"))


def minimax_m2(m: Model, x: Array) -> Array:
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    q = b.rms_norm(m, q.reshape(len(x), -1), "attn_q_norm").reshape(q.shape)
    k = b.rms_norm(m, k.reshape(len(x), -1), "attn_k_norm").reshape(k.shape)
    q, k = (b.rope(part, *b.scaled_frequencies(m)) for part in (q, k))
    x = x + b.linear(m, b.attend(m, q, k, v), "attn_output")
    normed = b.rms_norm(m, x, "ffn_norm")
    return x + b.experts(m, normed, b.route(m, normed, b.sigmoid), b.silu)


def deepseek2(m: Model, x: Array) -> Array:
    """As in the paper, every head's keys and values are expanded from the latent vector."""
    normed, size = b.rms_norm(m, x, "attn_norm"), m.key("attention.key_length_mla")
    q = b.linear(m, b.rms_norm(m, b.linear(m, normed, "attn_q_a"), "attn_q_a_norm"), "attn_q_b")
    q, q_rope = np.split(b.split_heads(q, size), [size - m.key("rope.dimension_count")], axis=-1)
    both = b.linear(m, normed, "attn_kv_a_mqa")
    latent, k_rope = np.split(both, [m.key("attention.kv_lora_rank")], axis=-1)
    latent = b.rms_norm(m, latent, "attn_kv_a_norm")
    k = np.einsum("tr,hrd->thd", latent, m.tensor("attn_k_b.weight"))
    v = np.einsum("tr,hdr->thd", latent, m.tensor("attn_v_b.weight"))

    radians = b.scaled_frequencies(m)[0]
    q = np.concatenate([q, b.rope(q_rope, radians, adjacent=True)], axis=-1)
    k_rope = b.rope(k_rope[:, None], radians, adjacent=True).repeat(k.shape[1], axis=1)
    k = np.concatenate([k, k_rope], axis=-1)
    mscale = 1 + m.key("rope.scaling.yarn_log_multiplier") * math.log(m.key("rope.scaling.factor"))
    x = x + b.linear(m, b.attend(m, q, k, v, scale=mscale**2 / math.sqrt(size)), "attn_output")
    return x + deepseek_moe(m, b.rms_norm(m, x, "ffn_norm"))


def mistral3(m: Model, x: Array) -> Array:
    q, k, v = b.qkv(m, b.rms_norm(m, x, "attn_norm"))
    q, k = (b.rope(part, b.scaled_frequencies(m)[0], adjacent=True) for part in (q, k))
    periods = np.arange(len(x)) // m.key("rope.scaling.original_context_length")
    q = q * (1 + m.key("attention.temperature_scale") * np.log1p(periods))[:, None, None]
    x = x + b.linear(m, b.attend(m, q, k, v), "attn_output")
    return x + b.glu(m, b.rms_norm(m, x, "ffn_norm"), b.silu)


def phi3(m: Model, x: Array) -> Array:
    heads = b.split_heads(b.linear(m, b.rms_norm(m, x, "attn_norm"), "attn_qkv"), b.head_size(m))
    ends = np.cumsum([m.key("attention.head_count"), m.key("attention.head_count_kv")])
    q, k, v = np.split(heads, ends, axis=1)
    q, k = (b.rope(part, *b.scaled_frequencies(m)) for part in (q, k))
    visible = b.causal(len(x), m.key("attention.sliding_window"))
    x = x + b.linear(m, b.attend(m, q, k, v, visible), "attn_output")
    gate, up = np.split(b.linear(m, b.rms_norm(m, x, "ffn_norm"), "ffn_up"), 2, axis=-1)
    return x + b.linear(m, b.silu(gate) * up, "ffn_down")


FAMILIES: dict[str, Callable[[Model, Array], Array]] = {
    "deepseek2": deepseek2,
    "deepseek4": hyper_connected.deepseek4,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "glm4moe": glm4moe,
    "glm5-next": hyper_connected.glm5_next,
    "gpt-oss": gpt_oss,
    "granitemoe": llama,
    "llama": llama,
    "minimax-m2": minimax_m2,
    "mistral3": mistral3,
    "nemotron_h": nemotron.nemotron_h,
    "nemotron_h_moe": nemotron.nemotron_h,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3,
    "qwen3next": qwen_hybrid.qwen35,
    "qwen35": qwen_hybrid.qwen35,
    "qwen35moe": qwen_hybrid.qwen35,
    "qwen4exp": qwen_hybrid.qwen4exp,
    "smallthinker": smallthinker,
}


def final_norm(m: Model, x: Array) -> Array:
    if m.architecture == "qwen4exp":
        return qwen_hybrid.mix_streams(m, x, "output_hc")
    if m.architecture == "deepseek4":
        x = hyper_connected.collapse(m, x, "output_hc")
    return b.rms_norm(m, x.mean(axis=1) if x.ndim == 3 else x, "output_norm")


def first_draft(m: Model, hidden: Array) -> Array:
    """The MTP block takes each token beside the hidden state before it, which starts at zero."""
    before = np.vstack([np.zeros_like(hidden[:1]), hidden[:-1]])
    both = np.hstack([b.rms_norm(m, m.kept["embeddings"], "nextn.enorm"), b.rms_norm(m, before, "nextn.hnorm")])
    x = FAMILIES[m.architecture](m, b.linear(m, both, "nextn.eh_proj"))
    return b.rms_norm(m, x, "nextn.shared_head_norm")


def logits(m: Model, tokens: list[int]) -> Array:
    """The model's logits, or those of its first draft if it has an MTP block."""
    table = m.tensors["token_embd.weight"]
    scale = math.sqrt(table.shape[1]) if m.architecture.startswith("gemma") else 1.0
    x: Array = table[tokens] * m.key("embedding_scale", scale)
    m.tokens, m.kept["embeddings"] = tokens, x
    if streams := m.key("hyper_connection.count"):
        x = x[:, None].repeat(streams, axis=1)
    layers = m.key("block_count") - m.key("nextn_predict_layers", 0)
    for layer in range(layers):
        m.layer = layer
        x = FAMILIES[m.architecture](m, x)
    m.layer = Model.NO_LAYER
    x = final_norm(m, x)
    if m.key("nextn_predict_layers"):
        m.layer = layers
        x = first_draft(m, x)
    out: Array = x @ m.tensors.get("output.weight", table).T / m.key("logit_scale", 1.0)
    if cap := m.key("final_logit_softcapping"):
        out = cap * np.tanh(out / cap)
    return out
