"""The blocks that the families are made of, in float64, written from their published equations.

Nothing here shares code with nibmul. An array has one row for each token of a whole sequence.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Activation = Callable[[Array], Array]


def numbers(tensor: gguf.ReaderTensor) -> Array:
    if tensor.tensor_type == gguf.GGMLQuantizationType.I32:
        return np.asarray(tensor.data, np.float64)
    return np.asarray(gguf.quants.dequantize(tensor.data, tensor.tensor_type), np.float64)


class Model:
    """A GGUF's keys and its dequantized tensors. Inside a layer, tensors are named without `blk.N.`."""

    NO_LAYER = -1

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self.fields = {name: field.contents() for name, field in reader.fields.items()}
        self.architecture: str = self.fields["general.architecture"]
        self.tensors = {tensor.name: numbers(tensor) for tensor in reader.tensors}
        self.layer = self.NO_LAYER
        self.tokens: list[int] = []
        # What one layer leaves for a later one.
        self.kept: dict[Any, Any] = {}

    def key(self, name: str, default: Any = None) -> Any:
        return self.fields.get(f"{self.architecture}.{name}", default)

    def full_name(self, name: str) -> str:
        return name if self.layer == self.NO_LAYER else f"blk.{self.layer}.{name}"

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.tensors

    def tensor(self, name: str) -> Array:
        return self.tensors[self.full_name(name)]


def sigmoid(x: Array) -> Array:
    tanh: Array = np.tanh(x / 2)
    return (1 + tanh) / 2


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def relu(x: Array) -> Array:
    return np.maximum(x, 0)


def gelu(x: Array) -> Array:
    tanh: Array = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x / 2 * (1 + tanh)


def softmax(x: Array) -> Array:
    weights: Array = np.exp(x - x.max(axis=-1, keepdims=True))
    total: Array = weights.sum(axis=-1, keepdims=True)
    return weights / total


def rms_norm(m: Model, x: Array, stem: str) -> Array:
    return normalize(m, x) * m.tensor(f"{stem}.weight").reshape(x.shape[-1:])


def normalize(m: Model, x: Array) -> Array:
    mean_square = (x**2).mean(axis=-1, keepdims=True)
    root: Array = np.sqrt(mean_square + m.key("attention.layer_norm_rms_epsilon"))
    return x / root


def linear(m: Model, x: Array, stem: str) -> Array:
    product = x @ np.atleast_2d(m.tensor(f"{stem}.weight")).T
    return product + m.tensor(f"{stem}.bias") if m.has(f"{stem}.bias") else product


def head_size(m: Model) -> int:
    return int(
        m.key("attention.key_length", m.key("embedding_length") // m.key("attention.head_count"))
    )


def split_heads(x: Array, size: int) -> Array:
    return x.reshape(len(x), -1, size)


def qkv(m: Model, x: Array) -> tuple[Array, Array, Array]:
    """The projections, each as [token, head, dimension]."""
    q, k, v = (split_heads(linear(m, x, f"attn_{part}"), head_size(m)) for part in "qkv")
    return q, k, v


def frequencies(m: Model, base: float) -> Array:
    """The radians that each pair of dimensions turns for one position."""
    rotated = m.key("rope.dimension_count", head_size(m))
    powers: Array = base ** (-np.arange(0, rotated, 2) / rotated)
    return powers


def scaled_frequencies(m: Model, base: float = 0) -> tuple[Array, float]:
    """The frequencies after the model's RoPE scaling, and the factor on the rotated dimensions."""
    base, factor = base or m.key("rope.freq_base"), m.key("rope.scaling.factor", 1.0)
    # The recorded sequences are longer than LongRoPE's short context.
    divisors = m.tensors.get("rope_freqs.weight", m.tensors.get("rope_factors_long.weight", 1.0))
    plain = frequencies(m, base) / divisors
    if m.key("rope.scaling.type") != "yarn":
        return plain / factor, m.key("rope.scaling.attn_factor", 1.0)
    trained = m.key("rope.scaling.original_context_length")
    # YaRN blends between the pairs that turn 32 times in the trained context, and once.
    fast, slow = (len(plain) * math.log(trained / (2 * math.pi * n), base) for n in (32, 1))
    if m.key("rope.scaling.yarn_truncate", m.architecture != "gpt-oss"):
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), slow
    stretched = np.clip((np.arange(len(plain)) - first) / (last - first), 0, 1)
    return plain * (1 - stretched + stretched / factor), 1 + math.log(factor) / 10


def rope(x: Array, radians: Array, gain: float = 1.0, adjacent: bool = False) -> Array:
    """Treats pairs of each head's leading dimensions as complex numbers, and turns them."""
    pairs = np.arange(len(radians))
    real, imaginary = (2 * pairs, 2 * pairs + 1) if adjacent else (pairs, pairs + len(pairs))
    turns = gain * np.exp(1j * np.arange(len(x))[:, None, None] * radians)
    turned = (x[..., real] + 1j * x[..., imaginary]) * turns
    out = x.copy()
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def causal(length: int, window: int | None = None) -> Mask:
    """For each query, the positions that it sees."""
    age = np.subtract.outer(np.arange(length), np.arange(length))
    visible: Mask = (age >= 0) & (age < (window or length))
    return visible


def attend(
    m: Model, q: Array, k: Array, v: Array, visible: Mask | None = None, scale: float | None = None
) -> Array:
    """Grouped-query attention, causal by default. The heads of the result are side by side."""
    k, v = (np.repeat(part, q.shape[1] // part.shape[1], axis=1) for part in (k, v))
    scale = scale or m.key("attention.scale", q.shape[2] ** -0.5)
    scores = np.einsum("qhd,khd->hqk", q, k) * scale
    scores = np.where(causal(len(q)) if visible is None else visible, scores, -np.inf)
    # A sink takes its share of the softmax, and adds nothing.
    sinks = m.tensor("attn_sinks.weight")[:, None, None] if m.has("attn_sinks.weight") else -np.inf
    scores = np.concatenate([scores, np.zeros_like(scores[..., :1]) + sinks], axis=-1)
    heads: Array = np.einsum("hqk,khd->qhd", softmax(scores)[..., :-1], v)
    return heads.reshape(len(q), -1)


def convolve(x: Array, taps: Array, dilation: int = 1, biases: Array | float = 0) -> Array:
    """A causal convolution of each channel, and then SiLU."""
    reach = (taps.shape[1] - 1) * dilation
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((reach, 0), (0, 0))), reach + 1, axis=0)
    return silu((windows[..., ::dilation] * taps).sum(axis=-1) + biases)


def glu(m: Model, x: Array, activation: Activation, suffix: str = "") -> Array:
    hidden = activation(linear(m, x, f"ffn_gate{suffix}")) * linear(m, x, f"ffn_up{suffix}")
    return linear(m, hidden, f"ffn_down{suffix}")


def among_largest(x: Array, count: int) -> Mask:
    chosen: Mask = x >= np.sort(x, axis=-1)[:, -count, None]
    return chosen


def route(m: Model, x: Array, gating: Activation) -> Array:
    """Each token's weight for every expert, which is 0 for those that it did not choose."""
    scores = gating(linear(m, x, "ffn_gate_inp"))
    ranked = scores + m.tensor("exp_probs_b.bias") if m.has("exp_probs_b.bias") else scores
    if groups := m.key("expert_group_count"):
        grouped = ranked.reshape(len(x), groups, -1)
        best_two = np.sort(grouped, axis=-1)[..., -2:].sum(axis=-1)
        wins = among_largest(best_two, m.key("expert_group_used_count"))
        ranked = np.where(wins[..., None], grouped, -np.inf).reshape(len(x), -1)
    weights: Array = np.where(among_largest(ranked, m.key("expert_used_count")), scores, 0)
    total: Array = weights.sum(axis=-1, keepdims=True) / m.key("expert_weights_scale", 1.0)
    return weights / total


def expert_linear(m: Model, x: Array, part: str, expert: int) -> Array:
    stem = f"ffn_{part}_exps"
    product: Array = x @ m.tensor(f"{stem}.weight")[expert].T
    if m.has(f"{stem}.scale"):
        product *= m.tensor(f"{stem}.scale")[expert]
    if m.has(f"{stem}.bias"):
        product += m.tensor(f"{stem}.bias")[expert]
    return product


def experts(
    m: Model, x: Array, weights: Array, activation: Activation, of_up: Activation = np.asarray
) -> Array:
    total = np.zeros_like(x)
    for expert, weight in enumerate(weights.T):
        gate, up = (expert_linear(m, x, part, expert) for part in ("gate", "up"))
        total += weight[:, None] * expert_linear(m, activation(gate) * of_up(up), "down", expert)
    return total


def swiglu_or_moe(m: Model, x: Array) -> Array:
    if m.has("ffn_gate_inp.weight"):
        return experts(m, x, route(m, x, softmax), silu)
    return glu(m, x, silu)
