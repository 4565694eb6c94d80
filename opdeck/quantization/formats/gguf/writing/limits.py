"""What llama.cpp requires of a file, beyond what opdeck's own reader does."""

import warnings
from collections.abc import Mapping, Sequence
from typing import cast

from opdeck.quantization.formats.gguf.header import Value

# By the names of the architectures.
NEVER_TIED = ("gpt-oss",)
_ALWAYS_TIED = ("gemma", "gemma2")
_WITH_ANY_BIAS = ("llama", "mistral3", "granite", "granitemoe", "granitehybrid", "gpt-oss")
_NEEDED_BIASES = {"gpt-oss": "attn_output", "granitehybrid": "ssm_conv1d"}
_WITH_SQUARE_QUERIES = ("qwen2", "phi3", "lfm2", "lfm2moe")

_USUAL_BIASES = ("attn_q", "attn_k", "attn_v", "ssm_dt", "ssm_conv1d", "exp_probs_b")
# These are not multiplied as matrices, or choose experts.
_IN_FP32 = ("norm.weight", "conv.weight", "conv1d.weight", "ffn_gate_inp.weight")


def is_block_matrix(name: str, shape: Sequence[int]) -> bool:
    """Whether llama.cpp accepts any type for this tensor. Every other tensor must be fp32."""
    is_matrix = len(shape) > 1 and shape[-2] > 1
    return is_matrix and name.endswith(".weight") and not name.endswith(_IN_FP32)


def check_limits(
    name: str, keys: Mapping[str, Value], tensors: Mapping[str, Sequence[int]]
) -> None:
    """Raises if llama.cpp could not run the file.

    `keys` are those under the architecture's name.
    """
    if name in _ALWAYS_TIED and "output.weight" in tensors:
        raise ValueError(f"its head is not tied to its embedding, as llama.cpp's {name} always is")
    for tensor, shape in tensors.items():
        *_, stem, kind = tensor.split(".")
        takes_it = stem in _USUAL_BIASES or (name in _WITH_ANY_BIAS and not stem.startswith("ssm"))
        if kind == "bias" and not takes_it:
            raise ValueError(f"it has the bias {tensor}, which llama.cpp's {name} lacks")
        if stem == _NEEDED_BIASES.get(name) and tensor.replace("weight", "bias") not in tensors:
            raise ValueError(f"it has no bias for {tensor}, which llama.cpp's {name} needs")
        if stem == "attn_output" and name in _WITH_SQUARE_QUERIES and len(set(shape)) > 1:
            raise ValueError(f"llama.cpp's {name} needs a head_dim of hidden_size over the heads")
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if name == "gemma2" and not keys[key]:
            raise ValueError(f"it has no {key}, which llama.cpp's {name} always applies")
    _warn_of_differences(name, keys)


def _warn_of_differences(name: str, keys: Mapping[str, Value]) -> None:
    """Warns of settings that llama.cpp ignores, in the publishers' own files too."""
    if keys.get("rope.scaling.yarn_truncate") is False:
        warnings.warn(
            "llama.cpp does not apply YaRN's truncate = False, and differs on long texts",
            stacklevel=1,
        )
    window, context = (keys.get(key, 0) for key in ("attention.sliding_window", "context_length"))
    if name == "phi3" and 0 < cast(int, window) < cast(int, context):
        warnings.warn(
            f"llama.cpp does not apply Phi-3's sliding window, and differs after {window} tokens",
            stacklevel=1,
        )
