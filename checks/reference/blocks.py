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
Activation = Callable[[Array], Array]


class Model:
    """A GGUF's keys and its dequantized tensors. Inside a layer, tensors are named without `blk.N.`."""

    NO_LAYER = -1

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self.fields = {name: field.contents() for name, field in reader.fields.items()}
        self.architecture: str = self.fields["general.architecture"]
        self.tensors: dict[str, Array] = {
            tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)
            for tensor in reader.tensors
        }
        self.layer = self.NO_LAYER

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
    mean_square = (x**2).mean(axis=-1, keepdims=True)
    root: Array = np.sqrt(mean_square + m.key("attention.layer_norm_rms_epsilon"))
    return x / root * m.tensor(f"{stem}.weight")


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


def scaled_frequencies(m: Model) -> tuple[Array, float]:
    """The frequencies after the model's RoPE scaling, and the factor on the rotated dimensions."""
    base, factor = m.key("rope.freq_base"), m.key("rope.scaling.factor", 1.0)
    plain = frequencies(m, base) / m.tensors.get("rope_freqs.weight", 1.0)
    if m.key("rope.scaling.type") != "yarn":
        return plain / factor, 1.0
    trained = m.key("rope.scaling.original_context_length")
    # YaRN blends between the pairs that turn 32 times in the trained context, and once.
    fast, slow = (len(plain) * math.log(trained / (2 * math.pi * n), base) for n in (32, 1))
    first, last = max(math.floor(fast), 0), math.ceil(slow)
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


def attend(m: Model, q: Array, k: Array, v: Array, window: int | None = None) -> Array:
    """Causal grouped-query attention. The heads of the result are side by side."""
    k, v = (np.repeat(part, q.shape[1] // part.shape[1], axis=1) for part in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * m.key("attention.scale", q.shape[2] ** -0.5)
    age = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    visible = (age >= 0) & (age < (window or len(q)))
    heads: Array = np.einsum("hqk,khd->qhd", softmax(np.where(visible, scores, -np.inf)), v)
    return heads.reshape(len(q), -1)


def glu(m: Model, x: Array, activation: Activation, suffix: str = "") -> Array:
    hidden = activation(linear(m, x, f"ffn_gate{suffix}")) * linear(m, x, f"ffn_up{suffix}")
    return linear(m, hidden, f"ffn_down{suffix}")


def route(m: Model, x: Array, gating: Activation) -> Array:
    """Each token's weight for every expert, which is 0 for those that it did not choose."""
    logits = linear(m, x, "ffn_gate_inp")
    least = np.sort(logits, axis=-1)[:, -m.key("expert_used_count"), None]
    weights: Array = np.where(logits >= least, gating(logits), 0)
    total: Array = weights.sum(axis=-1, keepdims=True)
    return weights / total


def experts(m: Model, x: Array, weights: Array, activation: Activation) -> Array:
    total = np.zeros_like(x)
    parts = (m.tensor(f"ffn_{part}_exps.weight") for part in ("gate", "up", "down"))
    for weight, gate, up, down in zip(weights.T, *parts, strict=True):
        total += weight[:, None] * ((activation(x @ gate.T) * (x @ up.T)) @ down.T)
    return total


def swiglu_or_moe(m: Model, x: Array) -> Array:
    if m.has("ffn_gate_inp.weight"):
        return experts(m, x, route(m, x, softmax), silu)
    return glu(m, x, silu)
