"""Takes over the layers of a model that transformers loaded through compressed-tensors."""

import contextlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from opdeck._utils.objects.methods import has_own_forward
from opdeck.inject.libraries import LibraryInjection, Takeover
from opdeck.integrations.transformers.attachment import forget_quantizer
from opdeck.nn.layers import adopt, is_transposed_linear
from opdeck.quantization.formats import compressed_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _Injection(LibraryInjection):
    def takeovers(self, model: nn.Module) -> list[Takeover]:
        # Wrappers hand unknown attributes on to the model inside, which must count only once.
        method = compressed_tensors.METHOD
        return [
            _Takeover(m) for m in model.modules() if vars(m).get("quantization_method") == method
        ]


class _Takeover:
    def __init__(self, model: "PreTrainedModel") -> None:
        self._model = model

    def run(self) -> None:
        model = self._model
        settings, dtype = model.config.quantization_config.to_dict(), model.dtype
        compressed_tensors.check(settings)
        weights: dict[Tensor, nn.Parameter] = {}  # by the stored codes, which keeps ties
        for name, module in model.named_modules():
            _remove_offloading(module)
            if not (parts := _stored_parts(module)):
                continue
            if (codes := parts["{}" if "{}" in parts else "{}_packed"]) not in weights:
                try:
                    weight = compressed_tensors.read(_with_codes(parts), settings)
                except ValueError as error:
                    raise ValueError(f"cannot take over {name}: {error}") from None
                weights[codes] = nn.Parameter(weight.to(dtype))
            _replace_parts(module, weights[codes])
        if hook := getattr(model, "ct_decompress_hook", None):
            hook.remove()
            del model.ct_decompress_hook

    def commit(self) -> None:
        forget_quantizer(self._model)


def _remove_offloading(module: nn.Module) -> None:
    """Removes the offloading wrapper that the model's first forward pass put on each module."""
    if hasattr(module, "_original_forward_func"):
        from compressed_tensors.offload.module import remove_module_offload

        remove_module_offload(module, True)
        if has_own_forward(module) and module.forward.__func__ is type(module).forward:  # type: ignore[attr-defined]
            del module.forward


def _stored_parts(module: nn.Module) -> dict[str, Tensor]:
    """The parts of its weight, if that is quantized. Some modules quantize only activations."""
    is_layer = isinstance(module, (nn.Linear, nn.Embedding)) or is_transposed_linear(module)
    if not (is_layer and hasattr(module, "quantization_scheme")):
        return {}
    held = {
        part: module._parameters.get(part.format("weight")) for part in compressed_tensors.PARTS
    }
    parts: dict[str, Tensor] = {part: t for part, t in held.items() if t is not None}
    return parts if "{}_scale" in parts else {}


def _replace_parts(module: nn.Module, weight: nn.Parameter) -> None:
    kept = {} if isinstance(module, nn.Embedding) else {"bias": module._parameters.get("bias")}
    module._parameters = {"weight": None, **kept}
    for attribute in ("forward", "quantization_scheme", "quantization_status"):
        with contextlib.suppress(AttributeError):
            delattr(module, attribute)
    adopt(module, {"weight": weight})


def _with_codes(parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """Recovers the codes, if the model's first forward pass has decompressed them to floats."""
    parts = {name: part.detach() for name, part in parts.items()}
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


extension = _Injection()
