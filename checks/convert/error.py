#!/usr/bin/env python3
"""Compare two quantizations of one model: tensor types, size, and squared error.

Exits with 1 unless OURS has the types and size of THEIRS, and at most 1% more error in each type.
Needs: gguf, numpy.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

SLACK = 1.01
# The metadata of two converters differs by a few keys.
SIZE_SLACK_BYTES = 4096
ROWS_AT_ONCE = 1024

Tensors = dict[str, gguf.ReaderTensor]


def read_tensors(path: Path) -> Tensors:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def rows(tensor: gguf.ReaderTensor, start: int) -> NDArray[np.float32]:
    stored = tensor.data.reshape(-1, tensor.data.shape[-1])[start : start + ROWS_AT_ONCE]
    return np.asarray(gguf.quants.dequantize(stored, tensor.tensor_type), dtype=np.float32)


def squared_errors(source: gguf.ReaderTensor, *others: gguf.ReaderTensor) -> NDArray[np.float64]:
    errors = np.zeros(len(others))
    for start in range(0, source.n_elements // int(source.shape[0]), ROWS_AT_ONCE):
        exact = rows(source, start)
        errors += [np.square(rows(other, start) - exact).sum(dtype=np.float64) for other in others]
    return errors


def layout(tensors: Tensors, name: str) -> str:
    if name not in tensors:
        return "missing"
    return f"{tensors[name].tensor_type.name} {tensors[name].shape.tolist()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the unquantized GGUF")
    parser.add_argument("ours", type=Path)
    parser.add_argument("theirs", type=Path)
    args = parser.parse_args()
    source, ours, theirs = (read_tensors(path) for path in (args.source, args.ours, args.theirs))

    failures = []
    by_type: defaultdict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))
    for name in sorted(source.keys() | ours.keys() | theirs.keys()):
        if name not in source:
            failures.append(f"{name} is not in the source")
        elif name not in ours or layout(ours, name) != layout(theirs, name):
            failures.append(f"{name} is {layout(ours, name)}, against {layout(theirs, name)}")
        else:
            errors = squared_errors(source[name], ours[name], theirs[name])
            by_type[ours[name].tensor_type.name] += errors
    by_type["all"] = sum(by_type.values(), np.zeros(2))

    print(f"{'type':6}{'ours':>14}{'theirs':>14}{'ratio':>8}")
    for kind, (our_error, their_error) in sorted(by_type.items()):
        ratio = f"{our_error / their_error:.3f}" if their_error else "-"
        print(f"{kind:6}{our_error:14.4f}{their_error:14.4f}{ratio:>8}")
        if not our_error <= SLACK * their_error:
            failures.append(f"the error in {kind} is larger")
    our_bytes, their_bytes = args.ours.stat().st_size, args.theirs.stat().st_size
    print(f"{'bytes':6}{our_bytes:14}{their_bytes:14}")
    if abs(our_bytes - their_bytes) > SIZE_SLACK_BYTES:
        failures.append("the sizes differ")

    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
