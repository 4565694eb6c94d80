"""A GGUF file's metadata as a transformers configuration.

transformers' own reading drops rotary scaling and head sizes, which gives a wrong model in silence.
"""

import math
from typing import Any

import torch
from torch import Tensor

# GGUF's architectures, and transformers' names for them.
MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "phi3": "phi3",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
_REQUIRED = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
# The larger Gemmas scale their scores by the width over the heads. Only their depth tells.
_DEPTH_OF_27B = {"gemma2": 46, "gemma3": 62}
# The tensors that are settings.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def settings_of(architecture: str, own: dict[str, Any], rope: dict[str, Tensor]) -> dict[str, Any]:
    """`own` is the metadata under the architecture's name."""
    if missing := [key for key in _REQUIRED if key not in own]:
        raise ValueError(f"it lacks {architecture}.{missing[0]}")
    settings = {name: own[key] for key, name in (_REQUIRED | _OPTIONAL).items() if own.get(key)}
    heads = settings["num_attention_heads"]
    even_share = settings["hidden_size"] // heads
    settings |= {
        "model_type": MODEL_TYPES[architecture],
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": (head_size := own.get("attention.key_length", even_share)),
        "rope_parameters": _rope(own, rope, head_size),
    }
    if architecture == "llama" and own.get("expert_count"):
        settings["model_type"] = "mixtral"
    if architecture == "qwen3moe":
        settings["norm_topk_prob"] = True
    if architecture == "phi3":
        original = own.get("rope.scaling.original_context_length", own["context_length"])
        settings["original_max_position_embeddings"] = original
    if architecture in _DEPTH_OF_27B:
        is_27b = own["block_count"] == _DEPTH_OF_27B[architecture]
        settings["query_pre_attn_scalar"] = even_share if is_27b else head_size
    if architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10000.0)}
        both = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
        settings["rope_parameters"] = both
        if "sliding_window" not in settings:
            settings["layer_types"] = ["full_attention"] * own["block_count"]
    return settings


def _rope(own: dict[str, Any], tensors: dict[str, Tensor], head_size: int) -> dict[str, Any]:
    theta, size = own.get("rope.freq_base", 10000.0), own.get("rope.dimension_count", head_size)
    rope = {"rope_type": "default", "rope_theta": theta}
    if size != head_size:
        rope["partial_rotary_factor"] = size / head_size
    scaling = {k.removeprefix("rope.scaling."): v for k, v in own.items() if "rope.scaling." in k}
    kind, original = scaling.pop("type", "none"), scaling.pop("original_context_length", None)
    scaling.pop("finetuned", None)
    divisors, short, long = map(tensors.get, ROPE_TENSORS)
    if divisors is not None:
        rope |= _llama3(divisors, theta)
    elif short is not None and long is not None:
        rope |= {
            "rope_type": "longrope",
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
        }
        rope["original_max_position_embeddings"] = original
        rope["attention_factor"] = scaling.pop("attn_factor", None)
    elif kind in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": scaling.pop("factor")}
        rope |= {"original_max_position_embeddings": original} if kind == "yarn" else {}
    elif kind != "none":
        scaling["type"] = kind
    if scaling:
        raise ValueError(f"opdeck does not know its rotary scaling {scaling}")
    return rope


def _llama3(divisors: Tensor, theta: float) -> dict[str, Any]:
    """The file has the result of Llama 3's rule, for which every release has the same bounds."""
    factor, (low, high), original = float(divisors.max()), (1.0, 4.0), 8192
    frequencies = theta ** -(torch.arange(len(divisors), dtype=torch.float64) / len(divisors))
    kept = ((original * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(1 / ((1 - kept) / factor + kept), divisors.double(), rtol=1e-3):
        raise ValueError("its rope_freqs do not follow Llama 3's rule")
    bounds = {"low_freq_factor": low, "high_freq_factor": high}
    return {
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": original,
        **bounds,
    }
