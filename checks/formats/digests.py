"""Prints the table that kernels/tests/properties/formats.rs holds each block format to.

    python checks/formats/digests.py Q4_K IQ2_XS ...

Needs `numpy`, and a `gguf` package that knows the formats: for Q2_0, the one in llama.cpp's source.
"""

import sys

import gguf
import numpy as np

BLOCKS = 2048


def noise(count: int) -> bytes:
    state, out = 1, bytearray()
    for _ in range(count):
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        out.append(state >> 56)
    return bytes(out)


def digest(name: str) -> int:
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.frombuffer(noise(BLOCKS * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(blocks.reshape(BLOCKS, -1), kind).astype(np.float32).ravel()
    values = np.where(np.isfinite(values) & (values != 0), values, np.float32(0))
    total = 0
    for bits in values.view(np.uint32).tolist():
        total = (total * 1_000_003 + bits) % 2**64
    return total


if __name__ == "__main__":
    for format_name in sys.argv[1:]:
        number = gguf.GGMLQuantizationType[format_name].value
        print(f"    (Format::{format_name}, {number}, {digest(format_name):#018x}),")
