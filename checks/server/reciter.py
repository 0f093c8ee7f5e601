"""A tiny model that recites chosen answers. Needs `gguf` and `numpy`."""

import re
from pathlib import Path

import gguf
import numpy as np

TAG = re.compile(r"(<\|[^<> ]+>|<\w+\|>|<｜[^<>｜]+｜>|｜DSML｜|</?think>|\[/?[A-Z_]{4,}\])")


def write_reciter(path: Path, source: str, scripts: list[list[str]]) -> list[int]:
    """Writes a model that goes on with a script from its first token, and returns those tokens.

    Each script's tokens are its own. The first use of a tag is a control token.
    """
    spelling = gguf.vocab.bytes_to_unicode()
    tokens, types = [*(spelling[byte] for byte in range(256)), "ab"], [1] * 257
    # The first two tell Harmony's vocabulary, in which `<|end|>` does not end the turn.
    tokens, types = [*tokens, "<|call|>", "<|return|>", "<s>", "</s>"], types + [3] * 4
    end, firsts, successors = len(tokens) - 1, [], {}
    for script in scripts:
        firsts.append(len(tokens))
        for piece in script:
            is_control = TAG.fullmatch(piece) and piece not in tokens
            successors[len(tokens)] = len(tokens) + 1
            # A lone surrogate stands for one byte of a character that was cut.
            raw = piece.encode(errors="surrogateescape")
            tokens.append(piece if is_control else "".join(spelling[byte] for byte in raw))
            types.append(3 if is_control else 1)
        successors[len(tokens) - 1] = end
    width = (len(successors) // 128 + 1) * 128
    embeddings, head = np.zeros((2, len(tokens), width), "f4")
    embeddings[:, 0] = 1
    for channel, (token, successor) in enumerate(successors.items(), 1):
        embeddings[token, 0], embeddings[token, channel], head[successor, channel] = (
            0,
            1,
            100 / width**0.5,
        )

    writer = gguf.GGUFWriter(path, "llama")
    sizes = {
        "block_count": 1,
        "context_length": 1 << 18,
        "embedding_length": width,
        "feed_forward_length": 32,
    }
    for key, size in (sizes | {"attention.head_count": 1, "attention.key_length": 32}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_value_length(32)
    writer.add_layer_norm_rms_eps(1e-9)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(end - 1)
    writer.add_eos_token_id(end)
    writer.add_chat_template(source)
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output.weight", head)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, "f4"))
    for name in ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "attn_output", "ffn_down"]:
        shape = (width, 32) if name in ("attn_output", "ffn_down") else (32, width)
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros(shape, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return firsts
