"""Writes or checks the reference logits of the test presets. `checks/record-logits` calls this."""

import argparse
import json
import sys
from pathlib import Path

import families
import numpy as np
from blocks import Model

# Two machines' float64 sums can differ in the last bit of a float32.
TOLERANCE = 1e-5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path, help="the folder that the test `write_presets` filled")
    parser.add_argument("recorded", type=Path, help="the folder of PRESET.f32 files")
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    parser.add_argument("presets", nargs="*", help="by default, all")
    arguments = parser.parse_intermixed_args()
    inputs = json.loads((arguments.inputs / "inputs.json").read_text())
    if unknown := set(arguments.presets) - set(inputs["presets"]):
        sys.exit(f"error: PRESETS in tests/product/models.rs lacks {', '.join(sorted(unknown))}")

    for preset in arguments.presets or inputs["presets"]:
        model = Model(arguments.inputs / f"{preset}.gguf")
        if model.architecture not in families.FAMILIES:
            sys.exit(f"error: FAMILIES in checks/reference/families.py lacks {model.architecture}")
        logits = families.logits(model, inputs["tokens"])[inputs["positions"]].astype("<f4").ravel()
        path = arguments.recorded / f"{preset}.f32"
        if not arguments.check:
            logits.tofile(path)
            print(f"wrote {path}")
            continue
        error = np.abs(logits - np.fromfile(path, "<f4")).max()
        print(f"{preset} is within {error:.1e}")
        if not error <= TOLERANCE:
            sys.exit(f"error: {path} is not what the reference gives")


if __name__ == "__main__":
    main()
