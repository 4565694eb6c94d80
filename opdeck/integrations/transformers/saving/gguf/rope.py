"""A model's rotary embedding as a GGUF file's keys and tensors."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from opdeck.integrations.transformers.release import recent_transformers
from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.file import ROPE_TENSORS
from opdeck.quantization.formats.gguf.header import Value

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class Rotation(NamedTuple):
    frequencies: Tensor
    magnitude: float


def parameters_by_layer_type(config: "PreTrainedConfig") -> dict[str | None, dict]:
    """None stands for all layers."""
    parameters = config.rope_parameters or {}
    if "rope_type" in parameters:
        return {None: parameters}
    return {kind: each for kind, each in parameters.items() if each}


def rotation_of(model: "PreTrainedModel", layer_type: str | None, length: int) -> Rotation:
    """What transformers computes for a sequence of that length."""
    config = model.config
    kind = parameters_by_layer_type(config)[layer_type]["rope_type"]
    functions = recent_transformers().modeling_rope_utils.ROPE_INIT_FUNCTIONS
    options = {} if layer_type is None else {"layer_type": layer_type}
    with torch.device("cpu"):
        if kind != "default":
            return Rotation(*functions[kind](config, seq_len=length, **options))
        method = "compute_default_rope_parameters"
        rotary = next(module for module in model.modules() if hasattr(module, method))
        return Rotation(*getattr(rotary, method)(config, **options))


def rope_contents(
    model: "PreTrainedModel", architecture: Architecture
) -> tuple[dict[str, Value], dict[str, Tensor]]:
    config = model.config
    by_type = parameters_by_layer_type(config)
    layer_type = None if None in by_type else "full_attention"
    parameters, theta = by_type[layer_type], float(by_type[layer_type]["rope_theta"])
    frequencies, magnitude = rotation_of(model, layer_type, 1)
    count, kind = len(frequencies), parameters["rope_type"]
    keys: dict[str, Value] = {"rope.freq_base": theta, "rope.dimension_count": 2 * count}
    if local := by_type.get("sliding_attention"):
        keys["rope.freq_base_swa"] = float(local["rope_theta"])
    tensors: dict[str, Tensor] = {}
    if kind in ("linear", "yarn"):
        original = parameters.get("original_max_position_embeddings")
        factor = parameters.get("factor") or config.max_position_embeddings / original
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
        if kind == "yarn":
            keys["rope.scaling.original_context_length"] = original
            magnitude /= 1 + 0.1 * math.log(max(factor, 1))  # which llama.cpp applies itself
    elif kind == "longrope":
        keys, tensors = _long_rope(keys, parameters, architecture)
    elif kind != "default" and architecture.has_rope_tensors:
        plain = theta ** -(torch.arange(count, dtype=torch.float64, device="cpu") / count)
        divisors = (plain / frequencies).float()
        tensors[ROPE_TENSORS[0]] = divisors.masked_fill((divisors - 1).abs() < 1e-6, 1)
    if not math.isclose(magnitude, 1, rel_tol=1e-6):
        keys["rope.scaling.attn_factor"] = float(magnitude)
    if architecture.only_long_rope:
        original = config.original_max_position_embeddings
        keys.setdefault("rope.scaling.original_context_length", original)
    return keys, tensors


def _long_rope(
    keys: dict[str, Value], parameters: dict, architecture: Architecture
) -> tuple[dict[str, Value], dict[str, Tensor]]:
    """A model that was opened from GGUF has LongRoPE for any factors that have no other name."""
    short, long = (
        torch.tensor(parameters[f"{length}_factor"], dtype=torch.float32, device="cpu")
        for length in ("short", "long")
    )
    if not torch.equal(short, long) or architecture.only_long_rope:
        original = parameters["original_max_position_embeddings"]
        tensors = dict(zip(ROPE_TENSORS[1:], (short, long), strict=True))
        return keys | {"rope.scaling.original_context_length": original}, tensors
    if (short == short[0]).all():
        return keys | {"rope.scaling.type": "linear", "rope.scaling.factor": float(short[0])}, {}
    return keys, {ROPE_TENSORS[0]: short}
