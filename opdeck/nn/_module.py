"""What the modules that hold quantized weights share: moving, and their state dict."""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck.ops.linear import Layout

from ._weight import QuantizedWeight, from_tiles, repacked

FORMAT_VERSION = 1


class QuantizedModule(nn.Module):
    """Its state dict has plain tensors, the same on every device: a weight as `packed` tiles, and
    `format`, which is the version and then the layout. A weight that such tiles cannot hold is
    there as it is."""

    _matrices: tuple[str, ...] = ("weight",)
    # Where injection chose the scheme, a state dict may come from a release that chose another,
    # or that left the module in float.
    _takes_stored_scheme = _takes_floats = False

    def register_parameter(self, name: str, param: Any) -> None:
        own = self._parameters.get(name) if name in self._matrices else None
        is_quantized = isinstance(param, QuantizedWeight)
        if own is not None and not (is_quantized and param.shape == own.shape):
            raise TypeError(f"{name} must be a QuantizedWeight of shape {list(own.shape)}")
        super().register_parameter(name, param)

    def _weights(self) -> dict[str, Any]:
        return {name: self._parameters[name] for name in self._matrices if name in self._parameters}

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        weights = self._weights()
        for weight in weights.values():
            if not isinstance(moved := fn(weight), QuantizedWeight):  # to_empty
                moved = zeros(weight._layout, moved.device, moved.dtype, weight.shape[:-2])
            if moved is not weight:
                weight.data = moved
        self._parameters.update(dict.fromkeys(weights))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._weights().items():
            weight = in_tiles(weight)
            if weight.packing == "tiles" and not weight._layout.is_wide(weight._packed):
                del destination[prefix + name]
                packed, format = _keys(prefix + name)
                destination[packed] = weight._packed if keep_vars else weight._packed.detach()
                destination[format] = torch.tensor([FORMAT_VERSION, *weight._layout], device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, unexpected, errors = rest
        for name, own in self._weights().items():
            packed, format = _keys(key := prefix + name)
            stored: Any = state_dict.pop(format, None)
            given = state_dict.get(key)
            if packed in state_dict:
                bias = state_dict.get(f"{prefix}bias")
                if problem := self._problem_with(own, state_dict[packed], stored, bias):
                    return errors.append(f"{packed}: {problem}")
                if (layout := Layout(*stored[1:].tolist())) != own._layout:
                    own.data = zeros(layout, own.device, own.dtype)
                state_dict[key] = from_tiles(state_dict.pop(packed).detach(), layout, own.dtype)
            elif given is not None and not isinstance(given, QuantizedWeight):
                if self._takes_floats and given.is_floating_point() and given.dim() == own.dim():
                    values = self._as_rows(given.detach()).to(own.dtype)
                    state_dict[key] = QuantizedWeight.from_float(values, own.bits, own.group_size)
                else:
                    unexpected.append(key)
                    del state_dict[key]
        known = len(missing)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        keys = {prefix + name for name in self._matrices}
        missing[known:] = [_keys(key)[0] if key in keys else key for key in missing[known:]]

    def _as_rows(self, values: Tensor) -> Tensor:
        return values

    def _problem_with(self, weight: Any, packed: Tensor, stored: Any, bias: Any) -> str | None:
        if stored is None or stored.dim() != 1 or not len(stored):
            return "its 'format' tensor is missing or damaged"
        (version, *layout), own = stored.tolist(), weight._layout
        if version != FORMAT_VERSION:
            return f"it has format version {version}, and this opdeck reads {FORMAT_VERSION}"
        if self._takes_stored_scheme and layout[2:] in ([4, 32], [8, 64], [8, own.in_features]):
            own = Layout(*own[:2], *layout[2:])
        if layout != list(own):
            return f"it was stored as {layout}, but the module has {own}"
        if (packed.dtype, packed.shape) != (torch.uint8, shape := (*weight.shape[:-2], *own.shape)):
            return f"packed is {packed.dtype} {list(packed.shape)}, not torch.uint8 {[*shape]}"
        if bias is not None and bias.shape != own[:1]:
            return f"bias is of shape {list(bias.shape)}, not {[own.out_features]}"
        return None


def with_weights(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with each pair of `packed` and `format` as the weight that they stand for."""
    joined = dict(state)
    for key, format in state.items():
        stem = key.removesuffix("format")
        if stem != key and f"{stem}packed" in state:
            name = stem[:-1] if stem.endswith("_") else f"{stem}weight"
            layout = Layout(*format[1:].tolist())
            joined[name] = from_tiles(joined.pop(f"{stem}packed"), layout, torch.float32)
            del joined[key]
    return joined


def _keys(key: str) -> tuple[str, str]:
    stem = key.removesuffix("weight") if key.rpartition(".")[2] == "weight" else f"{key}_"
    return f"{stem}packed", f"{stem}format"


def in_tiles(weight: QuantizedWeight) -> QuantizedWeight:
    return repacked(weight, torch.device("cpu")) if weight.packing == "rows" else weight


def zeros(
    layout: Any, device: torch.device, dtype: torch.dtype, stack: Any = ()
) -> QuantizedWeight:
    on = device if device.type == "meta" else "cpu"
    packed = torch.zeros(*stack, *layout.shape, dtype=torch.uint8, device=on)
    return repacked(from_tiles(packed, layout, dtype), device)
