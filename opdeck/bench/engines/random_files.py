"""GGUF files with the shapes of Llama 3 and random codes. None of opdeck's code writes them."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opdeck._utils.imports import require

from .vocabulary import CHAT_TEMPLATE, MARKS, tokens_and_merges

_VOCABULARY, _KEY_HEADS = 128256, 8
# Where a block of each type has its fp16 numbers, and values that make a weight about 0.02.
_NUMBERS = {"Q4_K": (0, (7e-5, 5.25e-4)), "Q6_K": (208, (1.5e-5,)), "Q8_0": (0, (2.7e-4,))}
# The type of most matrices, and of those to which llama.cpp gives more bits.
_MIXES = {"Q4_K_M": ("Q4_K", "Q6_K"), "Q8_0": ("Q8_0", "Q8_0")}


class Shape(NamedTuple):
    layers: int
    width: int
    inner_width: int
    heads: int
    is_tied: bool


SHAPES = {
    "1B": Shape(16, 2048, 8192, 32, is_tied=True),
    "3B": Shape(28, 3072, 8192, 24, is_tied=True),
    "8B": Shape(32, 4096, 14336, 32, is_tied=False),
}


def write_random_llama(path: Path, shape: Shape, mix: str, *, has_tokenizer: bool = False) -> None:
    gguf, (usual, precise) = require("gguf", "gguf"), _MIXES[mix]
    writer, blocks = gguf.GGUFWriter(path, "llama"), functools.cache(_random_blocks)
    layers, width, inner_width, heads, _ = shape
    for key, value in {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "feed_forward_length": inner_width,
        "head_count": heads,
        "head_count_kv": _KEY_HEADS,
        "layer_norm_rms_eps": 1e-5,
        "rope_freq_base": 5e5,
        "vocab_size": _VOCABULARY,
        **(_tokenizer_keys() if has_tokenizer else {"tokenizer_model": "none"}),
    }.items():
        getattr(writer, f"add_{key}")(value)

    def add(name: str, rows: int, columns: int, kind: str) -> None:
        stored = blocks(rows, columns, kind)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[kind])

    add("token_embd", _VOCABULARY, width, precise if shape.is_tied else usual)
    if not shape.is_tied:
        add("output", _VOCABULARY, width, precise)
    norms, key_width, eighth = ["output_norm"], width // heads * _KEY_HEADS, layers // 8
    for layer in range(layers):
        is_precise = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
        sensitive = precise if is_precise else usual
        add(f"blk.{layer}.attn_q", width, width, usual)
        add(f"blk.{layer}.attn_k", key_width, width, usual)
        add(f"blk.{layer}.attn_v", key_width, width, sensitive)
        add(f"blk.{layer}.attn_output", width, width, usual)
        add(f"blk.{layer}.ffn_gate", inner_width, width, usual)
        add(f"blk.{layer}.ffn_up", inner_width, width, usual)
        add(f"blk.{layer}.ffn_down", width, inner_width, sensitive)
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name in norms:
        writer.add_tensor(f"{name}.weight", torch.ones(width).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tokenizer_keys() -> dict[str, object]:
    kinds, (tokens, merges) = require("gguf", "gguf").TokenType, tokens_and_merges(_VOCABULARY)
    return {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": tokens,
        "token_types": [kinds.CONTROL if token in MARKS else kinds.NORMAL for token in tokens],
        "token_merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": False,
        "chat_template": CHAT_TEMPLATE,
    }


def _random_blocks(rows: int, columns: int, kind: str) -> Any:
    gguf, (start, numbers) = require("gguf", "gguf"), _NUMBERS[kind]
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    words = torch.empty(rows * columns // values * size // 8, dtype=torch.int64)
    blocks = words.random_(-(2**63), None).view(torch.uint8).view(-1, size)
    if kind == "Q8_0":
        blocks.view(torch.int8).clamp_(min=-127)  # llama.cpp never writes -128
    blocks[:, start : start + 2 * len(numbers)] = torch.tensor(numbers).half().view(torch.uint8)
    return blocks.view(rows, -1).numpy()
