"""Takes over the layers of a model that transformers loaded through compressed-tensors."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from opdeck.quantization.formats import compressed_tensors

from .layers import quantized_class, to_quantized


def compressed_models(model: nn.Module) -> list[Any]:
    method = compressed_tensors.METHOD
    return [m for m in model.modules() if vars(m).get("quantization_method") == method]


def take_over(model: Any) -> None:
    settings, dtype = model.config.quantization_config.to_dict(), model.dtype
    compressed_tensors.check(settings)
    weights: dict[int, tuple[Any, nn.Parameter]] = {}  # by the codes' id, which keeps ties
    for name, module in model.named_modules():
        if "_original_forward_func" in vars(module):  # its first call put each module under this
            offload = importlib.import_module("compressed_tensors.offload.module")
            offload.remove_module_offload(module, True)
            if "forward" in vars(module) and module.forward.__func__ is type(module).forward:
                del module.forward
        if "quantization_scheme" not in vars(module) or not quantized_class(module):
            continue
        held = {key: value for key, value in module._parameters.items() if value is not None}
        keys = {part: part.format("weight") for part in compressed_tensors.PARTS}
        parts = {part: held[key].detach() for part, key in keys.items() if key in held}
        if "{}_scale" not in parts:  # only its activations are quantized
            continue
        if id(codes := held.get("weight", held.get("weight_packed"))) not in weights:
            try:
                weight = compressed_tensors.read(_with_codes(parts), settings)
            except ValueError as error:
                raise ValueError(f"cannot take over {name}: {error}") from None
            weights[id(codes)] = codes, nn.Parameter(weight.to(dtype))
        own = vars(module)
        own["_parameters"] = {"weight": None}
        if isinstance(module, nn.Linear):
            own["_parameters"]["bias"] = held.get("bias")
        for attribute in ("forward", "quantization_scheme", "quantization_status"):
            own.pop(attribute, None)
        to_quantized(module, {"weight": weights[id(codes)][1]})
    if hook := vars(model).pop("ct_decompress_hook", None):
        hook.remove()


def _with_codes(parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its first call has left the model with floats, which are still whole steps."""
    if (values := parts.get("{}")) is None or not values.is_floating_point():
        return parts
    scale = parts["{}_scale"].float()
    zero = parts.get("{}_zero_point", torch.zeros_like(scale)).to(torch.int8)
    groups = values.float().unflatten(1, (scale.shape[-1], -1))
    steps = (groups / scale[..., None]).nan_to_num_()
    if not (steps - steps.round()).abs().le(steps.abs() * 2**-7).all():
        raise ValueError("its weight was changed after it was decompressed")
    codes = (steps.round() + zero[..., None]).flatten(1).to(torch.int8)
    return {"{}": codes, "{}_scale": scale, "{}_zero_point": zero}
