"""A GGUF file's rotary embedding as transformers' `rope_parameters`, by llama.cpp's rules."""

import math

import torch
from torch import Tensor

from opdeck.quantization.formats.gguf.file import ROPE_TENSORS
from opdeck.quantization.formats.gguf.keys import Keys

Parameters = dict[str, str | float | list[float]]

# For our architectures, llama.cpp runs YaRN with these values, whatever the file says.
_FIXED_IN_YARN = {
    "yarn_attn_factor": 1.0,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_ext_factor": 1.0,
    "yarn_log_multiplier": 0.0,
}


def rope_parameters(
    keys: Keys, tensors: dict[str, Tensor], size: int, only_long_rope: bool
) -> Parameters:
    """`size` is the number of a head's columns that rotate."""
    theta = keys.number("rope.freq_base", 10000.0)
    kind, factor = _scaling(keys)
    magnitude = keys.number("rope.scaling.attn_factor", 1.0)
    for name, tensor in tensors.items():
        if tensor.shape != (size // 2,) or not (tensor.isfinite() & (tensor > 0)).all():
            raise ValueError(f"its tensor {name} is not {size // 2} positive numbers")
    divisors, short, long = map(tensors.get, ROPE_TENSORS)

    if kind == "yarn":
        if tensors or only_long_rope:
            raise keys.refusal("rope.scaling.type", "transformers has no YaRN for this model")
        return _yarn(keys, theta, factor, magnitude)
    if short is not None and long is not None and divisors is None:
        return _longrope(theta, short * factor, long * factor, magnitude, original_length(keys))
    if short is not None or long is not None or kind == "longrope":
        raise ValueError(f"LongRoPE needs {' and '.join(ROPE_TENSORS[1:])}, and no other factors")
    if magnitude == 1 and divisors is None:
        if factor == 1:
            return {"rope_type": "default", "rope_theta": theta}
        if not only_long_rope:
            return {"rope_type": "linear", "rope_theta": theta, "factor": factor}
    if divisors is None:
        divisors = torch.ones(size // 2)
    elif magnitude == factor == 1 and not only_long_rope and (named := _llama3(divisors, theta)):
        return named
    return _with_divisors(keys, theta, divisors * factor, magnitude)


def local_rope_parameters(keys: Keys, size: int) -> Parameters:
    """For sliding-window layers whose positions are never scaled."""
    theta = keys.number("rope.freq_base_swa", 10000.0)
    if (magnitude := keys.number("rope.scaling.attn_factor", 1.0)) == 1:
        return {"rope_type": "default", "rope_theta": theta}
    return _with_divisors(keys, theta, torch.ones(size // 2), magnitude)


def original_length(keys: Keys) -> int:
    original = keys.size("rope.scaling.original_context_length", 0, least=0)
    return original or keys.size("context_length")


def _scaling(keys: Keys) -> tuple[str, float]:
    """A factor with no type is linear, and a factor of zero is none."""
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.refusal("rope.scaling.type", "opdeck knows none, linear, yarn and longrope")
    earlier = keys.number("rope.scale_linear", 0.0, may_be_zero=True)
    factor = keys.number("rope.scaling.factor", earlier, may_be_zero=True)
    keys.skip("rope.scaling.finetuned", "rope.scaling.original_context_length")
    for key, value in _FIXED_IN_YARN.items():
        keys.skip_as_llama_cpp(f"rope.scaling.{key}", value)
    keys.skip_as_llama_cpp("rope.scaling.yarn_truncate", True)
    return kind, factor if factor and kind != "none" else 1.0


def _yarn(keys: Keys, theta: float, factor: float, magnitude: float) -> Parameters:
    parameters: Parameters = {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": factor,
        "original_max_position_embeddings": original_length(keys),
    }
    if magnitude != 1:  # llama.cpp multiplies by it, where transformers' replaces YaRN's own
        parameters["attention_factor"] = magnitude * (1 + 0.1 * math.log(max(factor, 1)))
    return parameters


def _longrope(
    theta: float, short: Tensor, long: Tensor, magnitude: float, switch_after: int
) -> Parameters:
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": switch_after,
        "attention_factor": magnitude,
        "factor": 1.0,  # it only serves to derive an attention_factor
    }


def _with_divisors(keys: Keys, theta: float, divisors: Tensor, magnitude: float) -> Parameters:
    """LongRoPE with the same factors for every length holds any frequencies."""
    return _longrope(theta, divisors, divisors, magnitude, keys.size("context_length"))


def _llama3(divisors: Tensor, theta: float) -> Parameters | None:
    """If the divisors follow Llama 3's rule, for which every release has the same bounds."""
    factor, (low, high), original = float(divisors.max()), (1.0, 4.0), 8192
    frequencies = theta ** -(torch.arange(len(divisors), dtype=torch.float64) / len(divisors))
    kept = ((original * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(1 / ((1 - kept) / factor + kept), divisors.double(), rtol=1e-4):
        return None
    return {
        "rope_type": "llama3",
        "rope_theta": theta,
        "factor": factor,
        "original_max_position_embeddings": original,
        "low_freq_factor": low,
        "high_freq_factor": high,
    }
