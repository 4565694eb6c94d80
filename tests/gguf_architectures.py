"""GGUF files with the keys and shapes that llama.cpp's converter wrote, and weights from a seed."""

import functools
import json
import zlib

import gguf
import gguf_files
import numpy as np

OUTLINES = gguf_files.FOREIGN / "llama-cpp-architectures.json"
LOGITS = gguf_files.FOREIGN / "llama-cpp-architectures.safetensors"

_SCALING = ".rope.scaling."
_NO_YARN = {_SCALING + key: None for key in ("type", "factor", "original_context_length")}
_DRAFTING = {"attn_norm": [64], "post_attention_norm": [64], "attn_q": [256, 64]}
_DRAFTING |= {"attn_k": [64, 64], "attn_v": [64, 64], "attn_output": [64, 128]}
_DRAFTING |= {f"ffn_{name}": [64, 64] for name in ("gate", "up", "down")}
_DRAFTING |= {name: [64] for name in ("attn_q_norm", "attn_k_norm", "nextn.enorm", "nextn.hnorm")}
_DRAFTING |= {"nextn.eh_proj": [64, 128]}
# Files as other models and earlier converters have them. By name: an outline, and the changes to
# its keys and its shapes. None leaves one out.
VARIANTS = {
    "qwen35 with a drafting layer": (
        "qwen35",
        {".block_count": 4, ".nextn_predict_layers": 1}
        | {".attention.recurrent_layers": None, ".full_attention_interval": 2},
        {f"blk.3.{name}.weight": shape for name, shape in _DRAFTING.items()},
    ),
    "gemma4 with keys that it does not use": (
        "gemma4 with shared keys",
        {".final_logit_softcapping": None, ".rope.freq_base_swa": None},
        {"blk.2.attn_k.weight": [16, 64], "blk.2.attn_v.weight": [16, 64]}
        | {"blk.2.attn_k_norm.weight": [16], "blk.1.layer_output_scale.weight": None},
    ),
    "granite with no multipliers": (
        "granite",
        {".attention.scale": None, ".embedding_scale": None, ".residual_scale": 0.0},
        {},
    ),
    "granitehybrid with positions": ("granitehybrid", {_SCALING + "finetuned": True}, {}),
    "mistral3 with no temperature": (
        "mistral3",
        _NO_YARN | {".attention.temperature_scale": None},
        {},
    ),
    "mistral3 with no multiplier": ("mistral3", {_SCALING + "yarn_log_multiplier": None}, {}),
    "deepseek2 with one matrix for keys and values": (
        "deepseek2, version 2",
        {".attention.key_length": 48, ".attention.value_length": 48, ".attention.head_count_kv": 2}
        | {".attention.key_length_mla": None, ".attention.value_length_mla": None},
        {f"blk.{layer}.attn_{name}_b.weight": None for layer in (0, 1) for name in "kv"}
        | {f"blk.{layer}.attn_kv_b.weight": [160, 64] for layer in (0, 1)},
    ),
    "deepseek2 with no groups": (
        "deepseek2, version 3",
        _NO_YARN | {".expert_group_count": None, ".expert_weights_norm": None},
        {"blk.1.exp_probs_b.bias": None},
    ),
}


@functools.cache
def outlines():
    return json.loads(OUTLINES.read_text())


def _drawn(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("ssm_a"):
        return -np.exp(noise - 1)
    if name.endswith(".bias") or "inp_shexp" in name:
        return noise / 4
    is_factor = len(shape) == 1 or name.endswith(("norm.weight", "ssm_d"))
    return 1 + noise / 4 if is_factor else noise / shape[-1] ** 0.5


def contents(name, keys=None, shapes=None):
    """The keys and the tensors. A key's leading dot stands for its architecture."""
    base, own_keys, own_shapes = VARIANTS.get(name, (name, {}, {}))
    outline = outlines()[base]
    architecture = outline["architecture"]
    keys = {".vocab_size": 288} | outline["keys"] | own_keys | (keys or {})
    keys = {architecture + key: value for key, value in keys.items()}
    keys |= {"general.architecture": architecture, "tokenizer.ggml.model": "none"}
    shapes = outline["shapes"] | own_shapes | (shapes or {})
    return keys, {n: _drawn(n, shape) for n, shape in shapes.items() if shape} | outline["values"]


def write(path, name, keys=None, shapes=None):
    return gguf_files.write(path, *contents(name, keys, shapes))


def write_quantized(folder, name, kind_of):
    """A file with each matrix in the block type `kind_of(name)`, and one with their values."""
    keys, tensors = contents(name)
    blocks, values = {}, {}
    for each, matrix in tensors.items():
        matrix = np.asarray(matrix, np.float32)
        is_matrix = matrix.ndim > 1 and matrix.shape[-1] % 32 == 0 and each.endswith(".weight")
        if is_matrix and "norm" not in each and "gate_inp" not in each:
            kind = gguf.GGMLQuantizationType[kind_of(each)]
            blocks[each] = gguf.quantize(matrix, kind), kind
            values[each] = gguf.dequantize(*blocks[each])
    quantized = gguf_files.write(folder / "quantized.gguf", keys, tensors | blocks)
    return quantized, gguf_files.write(folder / "floats.gguf", keys, tensors | values)
