"""GGUF files with chosen keys, for the tests and for recording what llama.cpp makes of them."""

import functools
import json
from pathlib import Path

import gguf
import numpy as np

FOREIGN = Path(__file__).parent / "quantization/formats/foreign"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
IDS = list(range(5, 245, 5))


def write(path, keys, tensors=None):
    """A value of None leaves its key or tensor out. A tuple has a tensor's blocks and type."""
    keys = {key: value for key, value in keys.items() if value is not None}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        is_size = kind == gguf.GGUFValueType.INT32 and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_size else kind)
    for name, values in (tensors or {}).items():
        if isinstance(values, tuple):
            writer.add_tensor(name, values[0], raw_dtype=values[1])
        elif values is not None:
            writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@functools.cache
def contents(name):
    reader = gguf.GGUFReader(FOREIGN / f"{name}.gguf")
    keys = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    return keys, {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}


def rewrite(path, name, keys=None, tensors=None):
    """A converted file in floats, with changes. A key's leading dot stands for its architecture."""
    old_keys, old_tensors = contents(name)
    prefix = old_keys["general.architecture"]
    keys = {prefix * key.startswith(".") + key: value for key, value in (keys or {}).items()}
    return write(path, old_keys | keys, old_tensors | (tensors or {}))


def _wave(count):
    return np.sin(np.arange(count) * 1.7)


_SCALING = ".rope.scaling."
_LINEAR = {_SCALING + "type": "linear", _SCALING + "factor": 4.0}
_YARN = {**_LINEAR, _SCALING + "type": "yarn", _SCALING + "original_context_length": 32}
_NO_WINDOW = {".attention.sliding_window": 0}
_LONG = {"rope_factors_short.weight": np.linspace(1, 3, 8), "rope_factors_long.weight": [9] * 8}
_BIASES = {"blk.0.attn_k.bias": _wave(32), "blk.0.ffn_up.bias": _wave(64)}
# By name: a converted file, and the changes to its keys and its tensors.
MODELS = {
    "scale_linear": ("llama-Q4_0", {".rope.scale_linear": 4.0}),
    "a factor and no type": ("llama-Q4_0", {_SCALING + "factor": 4.0}),
    "both factors": ("llama-Q4_0", {**_LINEAR, ".rope.scale_linear": 2.0}),
    "a factor and the type none": ("llama-Q4_0", {**_LINEAR, _SCALING + "type": "none"}),
    "a factor of zero": ("llama-Q4_0", {**_LINEAR, _SCALING + "factor": 0.0}),
    "attn_factor": ("llama-Q4_0", {**_LINEAR, _SCALING + "attn_factor": 1.3}),
    "any rope_freqs": ("llama-Q4_0", {}, {"rope_freqs.weight": 2 + _wave(16)}),
    "Llama 3's rope_freqs and a factor": ("llama-Q8_0", _LINEAR),
    "LongRoPE in Llama": (
        "llama-Q4_1",
        {_SCALING + "type": "longrope", _SCALING + "original_context_length": 512},
        _LONG,
    ),
    "YaRN's attn_factor": ("qwen2-Q8_0", {_SCALING + "attn_factor": 0.7}),
    "YaRN with no original length": ("qwen2-Q8_0", {_SCALING + "original_context_length": None}),
    "YaRN's own keys": (
        "qwen2-Q8_0",
        {
            _SCALING + "yarn_attn_factor": 0.7,
            _SCALING + "yarn_beta_fast": 2.0,
            _SCALING + "yarn_beta_slow": 0.1,
            _SCALING + "yarn_ext_factor": 0.5,
            _SCALING + "yarn_log_multiplier": 0.1,
            _SCALING + "yarn_truncate": False,
        },
    ),
    "some biases": ("llama-Q4_0", {}, _BIASES),
    "Qwen2 without a bias": ("qwen2-Q8_0", {}, {"blk.0.attn_q.bias": None}),
    "a window in Llama": ("llama-Q4_0", {".attention.sliding_window": 4}),
    "a window in Mixtral": ("mixtral-Q8_0", {".attention.sliding_window": 4}),
    "heads by layer": ("gemma2-Q8_0", {".attention.head_count_kv": [1, 1]}),
    "Qwen3-MoE with no expert size": (
        "qwen3_moe-Q8_0",
        {".expert_feed_forward_length": None, ".feed_forward_length": 64},
    ),
    "Phi-3, linear": ("phi3-Q8_0", {**_NO_WINDOW, **_LINEAR}),
    "Phi-3, partly rotated": ("phi3-Q8_0", {**_NO_WINDOW, ".rope.dimension_count": 12}),
    "Phi-3, LongRoPE": ("phi3-Q8_0", {**_NO_WINDOW, _SCALING + "attn_factor": 1.2}, _LONG),
    "Phi-3, LongRoPE with no attn_factor": (
        "phi3-Q8_0",
        {**_NO_WINDOW, ".context_length": 131072},
        _LONG,
    ),
    "Gemma 2 with no window key": ("gemma2-Q8_0", {".attention.sliding_window": None}),
    "Gemma 2's caps": ("gemma2-Q8_0", {".attn_logit_softcapping": 1.0}),
    "Gemma 2, linear": ("gemma2-Q8_0", _LINEAR),
    "Gemma 3's pattern": ("gemma3_text-Q8_0", {".attention.sliding_window_pattern": 2}),
    "Gemma 3 with no window": ("gemma3_text-Q8_0", _NO_WINDOW),
    "Gemma 3, YaRN": (
        "gemma3_text-Q8_0",
        {**_YARN, _SCALING + "attn_factor": 1.2, ".rope.freq_base_swa": 100.0},
    ),
}

TEXTS = [
    "",
    " ",
    "the text in lines",
    "  the   text\t\tin \n\n lines \r\n" + " " * 11,
    "He'S they'RE won't 1234567 + 12.5% (x<=y)/z `a`\n/CamelCaseWORDS",
    "naïve über cafe\u0301 Привет мирМир 中文かな 한글 🦙！ ½ ٣٤٥٦。\u3000\xa0x",
    "<s>the</s> the<|user|>\n the <|end|>\n<|endoftext|> the<think>  the",
    "<｜begin▁of▁sentence｜>the<|eot_id|> the <EOT>",
]


def _vocabulary(model, entries, **keys):
    """`entries` has each token's text and type."""
    keys |= {"model": model, "tokens": list(entries), "token_type": list(entries.values())}
    return {"general.architecture": "llama"} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}


def sentencepiece(marks=None, **keys):
    letters = "▁abcdefghijklmnopqrstuvwxyzü"
    # The ids are not in the order of the scores, and the runs of spaces share one.
    scored = {"in": -5, "▁t": -1, "he": -2, "▁the": -3, "ne": -4, "ex": -7, "te": -0.5, "▁in": -6}
    scored |= {"▁" * count: -1e9 for count in (2, 4, 3, 5)}
    entries = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    entries |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    entries |= dict.fromkeys([*scored, *letters], NORMAL) | (marks or {})
    scores = [float(scored.get(text, -100)) for text in entries]
    return _vocabulary("llama", entries, **{"scores": scores, **keys})


def byte_level(pre, marks=None, **keys):
    """Any two neighbours in `TEXTS` can merge, so that a wrong split shows in the ids."""
    from tokenizers import pre_tokenizers

    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    text = spelling.pre_tokenize_str("".join(TEXTS[:6]))[0][0]
    pairs = sorted({text[at : at + 2] for at in range(len(text) - 1)}, reverse=True)
    entries = {"<｜begin▁of▁sentence｜>": CONTROL, "<|endoftext|>": CONTROL}
    entries |= dict.fromkeys([*sorted(spelling.alphabet()), *pairs, "Ġtext"], NORMAL)
    merges = [" ".join(pair) for pair in pairs]
    keys = {"pre": pre, "merges": merges, "bos_token_id": 0, "eos_token_id": 1, **keys}
    return _vocabulary("gpt2", entries | (marks or {}), **keys)


def gemma4(**keys):
    """Any two neighbours in `TEXTS` that are ASCII can merge, even across a line's end."""
    text = "".join(TEXTS[:6]).encode("ascii", "ignore").decode().replace(" ", "▁")
    pairs = sorted({text[at : at + 2] for at in range(len(text) - 1)}, reverse=True)
    entries = dict.fromkeys(("<pad>", "<eos>", "<bos>", "<turn|>"), CONTROL)
    entries |= {"<|tool_response>": USER_DEFINED, "<think>": USER_DEFINED, "</s>": NORMAL}
    entries |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    entries |= dict.fromkeys([*sorted(set(text)), "ü", *pairs], NORMAL)
    keys = {"merges": [" ".join(pair) for pair in pairs], "add_space_prefix": False, **keys}
    return _vocabulary("gemma4", entries, bos_token_id=2, eos_token_id=1, **keys)


PHI3_MARKS = {"<|endoftext|>": CONTROL, "<|user|>": CONTROL, "<|end|>": USER_DEFINED}
_PRE_TOKENIZERS = (
    "default falcon gpt-2 smollm llama-bpe smaug-bpe qwen2 qwen35 seed-coder tekken gpt-4o "
    "deepseek-coder deepseek-llm deepseek-v3 bloom viking"
)


def vocabularies():
    harmony = dict.fromkeys(("<|end|>", "<|return|>", "<|call|>", "<|start|>"), CONTROL)
    code = dict.fromkeys(("<EOT>", "<|fim_pad|>", "<|file_sep|>", "<|eom_id|>", "</s>"), NORMAL)
    return {name: byte_level(name) for name in _PRE_TOKENIZERS.split()} | {
        "no pre-tokenizer": byte_level(None),
        "Llama 3 that adds no BOS": byte_level("llama-bpe", add_bos_token=False),
        "BOS and EOS added": byte_level("qwen2", add_bos_token=True, add_eos_token=True),
        "user-defined": byte_level("gpt-2", dict.fromkeys(("<think>", "ü", "  "), USER_DEFINED)),
        "a letter pads": byte_level("gpt-2", padding_token_id=70, bos_token_id=None),
        "stops by text": byte_level("gpt-2", code),
        "stops by key": byte_level("gpt-2", eot_token_id=40, eom_token_id=41, fim_rep_token_id=42),
        "harmony": byte_level("gpt-2", harmony),
        "SentencePiece": sentencepiece(),
        "no space prefix": sentencepiece({"  ": USER_DEFINED}, add_space_prefix=False),
        "no BOS": sentencepiece(add_bos_token=False, bos_token_id=9999),
        "Gemma 4": gemma4(add_bos_token=False),
        "Phi-3": sentencepiece(PHI3_MARKS) | {"general.name": "Phi3"},
        "Phi-3 by another name": sentencepiece(PHI3_MARKS) | {"general.name": "Phi 3.5"},
    }


def recorded_tokens():
    return json.loads((FOREIGN / "llama-cpp-tokens.json").read_text(encoding="utf-8"))
