"""Compares `nibmul tokenize` with llama.cpp.

It runs the tests of the BPE and SentencePiece vocabularies in llama.cpp's source. Given
`llama-tokenize`, it also tries every pre-tokenizer that the source names, and the special tokens of
four vocabularies, on seeded random text.

Needs `pip install gguf`. Exits with 1 if any text gives other tokens.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf

# These are for encoders and speech models. They normalize their text and are not byte-level.
UNSUPPORTED = {"mmbert", "soprano", "whitespace"}
CHARACTERS = (
    "      \n\n\r\t\u00a0\u2003\u3000\x0b\x1d''.,!?_-/([<|>$`~\"0179\u00b2\u0663"
    "aestdmAZSéÉßЖж我はカ가ก。，…“🦙\u0301\u093f\u200c"
)
WHOLE_WORD = " there"
FRAGMENTS = [*CHARACTERS, "'s", "'RE", "'ll", WHOLE_WORD, "\r\n", " " * 7, "123", "20261229"]
PEER_FLAGS = ["--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]


def tokens(command: list[str | Path], text: bytes) -> list[int] | None:
    done = subprocess.run(command, input=text, capture_output=True, check=False)
    return None if done.returncode else list(json.loads(done.stdout))


def run_vocabulary_tests(nibmul: Path, source: Path) -> bool:
    passed = total = 0
    for inputs in sorted(source.glob("models/ggml-vocab-*.gguf.inp")):
        model = inputs.with_suffix("")
        if "bert" in model.name:
            continue
        lines = inputs.with_suffix(".out").read_text().splitlines()
        texts = inputs.read_bytes().split(b"\n__ggml_vocab_test__\n")[: len(lines)]
        matches = sum(
            tokens([nibmul, "tokenize", model], text) == [int(id) for id in line.split()]
            for text, line in zip(texts, lines, strict=True)
        )
        print(f"{model.name}: {matches} of {len(lines)}", flush=True)
        passed, total = passed + matches, total + len(lines)
    print(f"{passed} of {total} vocabulary tests pass")
    return 0 < passed == total


def write_vocabulary(path: Path, pre: str, is_character_level: bool) -> None:
    """Every pair of symbols in the texts merges, so a misplaced cut changes the tokens."""
    alphabet = "".join(FRAGMENTS)
    if is_character_level:
        fallbacks = [f"<0x{byte:02X}>" for byte in range(256)]
        used = symbols = sorted(set(alphabet.replace(" ", "▁")) - {"🦙"})
        whole = ["\n\n\n"]
    else:
        spelling = gguf.vocab.bytes_to_unicode()
        fallbacks, symbols = [], [spelling[byte] for byte in range(256)]
        used = [spelling[byte] for byte in sorted(set(alphabet.encode()))]
        whole = ["".join(spelling[byte] for byte in WHOLE_WORD.encode())]
    pairs = [(left, right) for left in used for right in used]
    random.Random(0).shuffle(pairs)
    normal = symbols + whole + [left + right for left, right in pairs]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    if pre:
        writer.add_tokenizer_pre(pre)
    writer.add_token_list(["<mask>", *fallbacks, *normal])
    writer.add_token_types([3] + [6] * len(fallbacks) + [1] * len(normal))
    writer.add_token_merges([" ".join(pair) for pair in pairs])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def compare_pre_tokenizers(nibmul: Path, source: Path, peer: Path) -> bool:
    code = (source / "src/llama-vocab.cpp").read_text()
    names = sorted({"", *re.findall(r'tokenizer_pre == "([^"]+)"', code)} - UNSUPPORTED)
    character_level = {"gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small"}
    text = "".join(random.Random(0).choices(FRAGMENTS, k=20_000)) + " " * 1500 + "a  "
    passed = 0
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "vocabulary.gguf"
        for name in names:
            write_vocabulary(model, name, name in character_level)
            expected = tokens([peer, "-m", model, *PEER_FLAGS], text.encode())
            if expected and tokens([nibmul, "tokenize", model], text.encode()) == expected:
                passed += 1
            else:
                print(f"{name or 'no name'}: {'differs' if expected else 'llama.cpp failed'}")
    print(f"{passed} of {len(names)} pre-tokenizers match")
    return 1 < passed == len(names)


def compare_special_tokens(nibmul: Path, source: Path, peer: Path) -> bool:
    """Special tokens among text and white space, as in a chat prompt."""
    names, passed = ["gemma-4", "llama-bpe", "phi-3", "qwen35"], 0
    for name in names:
        model = source / f"models/ggml-vocab-{name}.gguf"
        fields = gguf.GGUFReader(model).fields
        pieces, types = (fields[f"tokenizer.ggml.{key}"] for key in ["tokens", "token_type"])
        special = [
            pieces.contents(id) for id, kind in enumerate(types.contents()) if kind in (3, 4)
        ]
        generator = random.Random(0)
        text = "".join(
            generator.choice(special) + "".join(generator.choices(FRAGMENTS, k=count % 5))
            for count in range(2000)
        ).encode()
        expected = tokens([peer, "-m", model, *PEER_FLAGS], text)
        if expected and tokens([nibmul, "tokenize", model], text) == expected:
            passed += 1
        else:
            print(f"{name}: {'differs' if expected else 'llama.cpp failed'}")
    print(f"{passed} of {len(names)} vocabularies match around special tokens")
    return passed == len(names)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nibmul", type=Path, help="the nibmul binary")
    parser.add_argument("source", type=Path, help="llama.cpp's source folder")
    parser.add_argument("--peer", type=Path, help="the llama-tokenize binary")
    args = parser.parse_args()
    nibmul = args.nibmul.resolve()
    good = run_vocabulary_tests(nibmul, args.source)
    if args.peer:
        good &= compare_pre_tokenizers(nibmul, args.source, args.peer.resolve())
        good &= compare_special_tokens(nibmul, args.source, args.peer.resolve())
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
