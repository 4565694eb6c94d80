"""Takes over the layers of a model that transformers loaded through compressed-tensors."""

from typing import Any

from torch import nn

from opdeck.formats import compressed_tensors

from ._layers import quantized_class, to_quantized


def compressed_models(model: nn.Module) -> list[Any]:
    method = compressed_tensors.METHOD
    return [m for m in model.modules() if vars(m).get("quantization_method") == method]


def take_over(model: Any) -> None:
    settings, dtype = model.config.quantization_config.to_dict(), model.dtype
    compressed_tensors.check(settings)
    weights: dict[int, tuple[Any, nn.Parameter]] = {}
    for name, module in model.named_modules():
        if "quantization_scheme" not in vars(module) or not quantized_class(module):
            continue
        held = dict(module._parameters.items())
        parts = {part: held[key].detach() for part, key in _parts(held).items()}
        codes = held.get("weight", held.get("weight_packed"))
        if id(codes) not in weights:
            try:
                weight = compressed_tensors.read(parts, settings)
            except ValueError as error:
                raise ValueError(f"cannot take over {name}: {error}") from None
            weights[id(codes)] = codes, nn.Parameter(weight.to(dtype))
        own = vars(module)
        own.update(_parameters={"weight": None}, _buffers=dict(module._buffers.items()))
        if isinstance(module, nn.Linear):
            own["_parameters"]["bias"] = held.get("bias")
        for attribute in ("forward", "quantization_scheme", "quantization_status"):
            own.pop(attribute, None)
        to_quantized(module, {"weight": weights[id(codes)][1]})
    if hook := vars(model).pop("ct_decompress_hook", None):
        hook.remove()


def _parts(held: dict[str, Any]) -> dict[str, str]:
    keys = {part: part.format("weight") for part in compressed_tensors.PARTS}
    return {part: key for part, key in keys.items() if held.get(key) is not None}
