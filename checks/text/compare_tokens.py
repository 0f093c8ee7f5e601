"""Compares `nibmul tokenize` with the `tokenizers` package on written and seeded random text.

Needs `pip install tokenizers`. Exits with 1 if any text gives other tokens.
"""

import argparse
import json
import random
import subprocess
import sys
import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

WRITTEN = {
    "empty": "",
    "prose": "It's late, isn't it? We'VE said \u201cno\u201d \u2014 they'll 'ave to wait\u2026\n\nFin.",
    "code": "fn main() {\n\tlet x_1 = a[i]+0x1F; // ok\r\n    print(f'{x!r:>10}')\n}\n\n\n",
    "digits": "1 22 333 4444 3.14159 1,000,000 2026-01-02 v1.2.3 \u00bd \u00b2 \u0663\u0664 \u2167",
    "spaced digits": "a  1\n  22\t\t3 \n4\n\n5   ",
    "CJK": "我想在apple工作1314151天～ 日本語のテキスト、です。 한국어 문장",
    "emoji": "🦙🦙 👩\u200d👩\u200d👧 🇳🇴 ❤\ufe0f 1\ufe0f\u20e3 👍🏽",
    "marks": "cafe\u0301 नमस्ते สวัสดี \u0301a !\u0301 Việt",
    "whitespace": " a  b   c\t\td \n \n\r\n\u00a0e\u2003\u2028f\u3000\u0085\x0b\x0c\x1c\x1d \u200b ",
    "controls": "".join(f"a{chr(code)}" for code in range(0xA1)) + "\ufeff\ufffd\U00040000",
    "long word": "ab" * 5000 + " " * 5000 + "=" * 5000,
}
FRAGMENTS = [
    *"    \n\n\r\t\u00a0\u2003\u3000\x0b\x1d\x04''.,!_-(<|>0179\u00b2\u0663aestdmAS\u017féß我は🦙\u0301\u093f",
    *["'s", "'RE", "'ll", "the", " and", "ing", "\r\n", "    "],
]


def random_text(rng: random.Random, specials: list[str]) -> str:
    """Mixes awkward fragments with special tokens, whole and cut, and any character."""

    def fragment() -> str:
        draw = rng.random()
        if draw < 0.02 and specials:
            return rng.choice(specials)[: rng.choice([4, 100])]
        if draw < 0.1:
            # Newer characters change class with each library's version of Unicode.
            character = chr(rng.randrange(0xD800))
            return "" if unicodedata.category(character) == "Cn" else character
        return rng.choice(FRAGMENTS)

    return "".join(fragment() for _ in range(2000))


def nibmul_tokens(nibmul: Path, model: Path, text: str) -> list[int]:
    command = [str(nibmul), "tokenize", str(model)]
    done = subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True)
    tokens: list[int] = json.loads(done.stdout)
    return tokens


def load_oracle(path: Path) -> Any:
    """From version 1.0, a tokenizer must be compiled before it encodes."""
    tokenizer: Any = Tokenizer.from_file(str(path))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def describe_difference(oracle: Any, actual: list[int], expected: list[int]) -> str:
    differing = (i for i, pair in enumerate(zip(actual, expected)) if pair[0] != pair[1])
    first = next(differing, min(len(actual), len(expected)))

    def around(tokens: list[int]) -> list[str]:
        nearby = tokens[max(first - 2, 0) : first + 4]
        return [oracle.decode([token], skip_special_tokens=False) for token in nearby]

    return f"at token {first}, nibmul has {around(actual)}, not {around(expected)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nibmul", type=Path, help="the nibmul binary")
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("tokenizer", type=Path, help="the same model's tokenizer.json")
    parser.add_argument("--random", type=int, default=100, help="how many random texts")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    oracle = load_oracle(args.tokenizer)
    added = json.loads(args.tokenizer.read_bytes())["added_tokens"]
    specials = [token["content"] for token in added]
    rng = random.Random(args.seed)
    texts = WRITTEN | {f"random {i}": random_text(rng, specials) for i in range(args.random)}

    failures = 0
    for name, text in texts.items():
        actual = nibmul_tokens(args.nibmul.resolve(), args.model, text)
        expected = list(oracle.encode(text, add_special_tokens=False).ids)
        if actual != expected:
            failures += 1
            print(f"{name}: {describe_difference(oracle, actual, expected)}")
    print(f"{len(texts) - failures} of {len(texts)} texts match")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
