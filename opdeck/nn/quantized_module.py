"""What the modules that hold quantized weights share: moving, a state dict and the way back."""

import types
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.optional import require
from opdeck.ops.linear.layout import Layout
from opdeck.quantization.linked_copy import LinkedCopy
from opdeck.quantization.weight import WEIGHT, QuantizedWeight, from_tiles, like, parts_of, repacked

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
            tiles = in_tiles(weight)
            if tiles.packing == "tiles" and not weight._layout.is_wide(tiles._packed):
                del destination[prefix + name]
                packed, format = state_keys(prefix + name)
                # torch.distributed.checkpoint looks each key up as an attribute.
                vars(self).update(dict.fromkeys(state_keys(name)))
                codes = packed_of(weight, tiles)
                destination[packed] = codes if keep_vars else codes.detach()
                destination[format] = torch.tensor([FORMAT_VERSION, *weight._layout], device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, unexpected, errors = rest
        if split := vars(self).get("_opdeck_state"):  # torch would call its hook too late
            split.before_loading(self, state_dict, prefix)
        stored: Any = [state_dict.get(prefix + name) for name in self._matrices]
        # A module that is tied to one that became float finds that weight on the quantized one.
        known = {
            w: vars(w)["_as_float"] for w in self._weights().values() if "_as_float" in vars(w)
        }
        if known or (self._takes_floats and all(map(_is_plain_float, stored))):
            self._become_float(known, trainable=True)
            for weight, floats in known.items():
                vars(weight)["_as_float"] = floats
            return self._load_from_state_dict(state_dict, prefix, *rest)
        for name, own in self._weights().items():
            packed, format = state_keys(key := prefix + name)
            stored = state_dict.pop(format, None)
            given = state_dict.get(key)
            if packed in state_dict:
                if given is not None:
                    return errors.append(f"{packed}: {key} is there too: remove one")
                bias = state_dict.get(f"{prefix}bias")
                if problem := self._problem_with(own, state_dict[packed], stored, bias):
                    return errors.append(f"{packed}: {problem}")
                if (layout := Layout(*stored[1:].tolist())) != own._layout:
                    own.data = zeros(layout, own.device, own.dtype)
                state_dict[key] = from_tiles(state_dict.pop(packed).detach(), layout, own.dtype)
            elif given is not None and not isinstance(given, QuantizedWeight):
                unexpected.append(key)  # a float layer's
                del state_dict[key]
        before = len(missing)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        keys = {prefix + name for name in self._matrices}
        missing[before:] = [state_keys(key)[0] if key in keys else key for key in missing[before:]]

    def _become_float(self, values: dict[Tensor, nn.Parameter], trainable: bool) -> None:
        """Takes its float class back. `values` has the weights met so far, which keeps ties."""
        own, weights = vars(self), self._weights()
        kind = own.pop(
            "_float_class", nn.Embedding if isinstance(self, nn.Embedding) else nn.Linear
        )
        if is_transposed := "nf" in own:  # release bcdf629 pickled such a layer with no class
            kind = require("transformers.pytorch_utils", "transformers").Conv1D
        if "_was_transposed" in own:
            own["is_transposed"] = is_transposed = own.pop("_was_transposed")
        for name in ("_matrices", "_takes_floats", "_takes_stored_scheme"):
            own.pop(name, None)
        for name, weight in weights.items():
            if weight not in values:
                floats = weight.dequantize()
                values[weight] = nn.Parameter(
                    floats.mT.contiguous() if is_transposed else floats, trainable
                )
            self._parameters[name] = values[weight]
        set_class(self, kind)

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


def set_class(module: nn.Module, kind: Any) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook calls it
        vars(module)["_old_forward"] = types.MethodType(kind.forward, module)


def _is_plain_float(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.is_floating_point()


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


def state_keys(key: str) -> tuple[str, str]:
    stem = key.removesuffix("weight") if key.rpartition(".")[2] == "weight" else f"{key}_"
    return f"{stem}packed", f"{stem}format"


def in_tiles(weight: QuantizedWeight) -> QuantizedWeight:
    is_devices_own = weight.packing in ("rows", "planes")
    return repacked(weight, torch.device("cpu"), "tiles") if is_devices_own else weight


def packed_of(weight: QuantizedWeight, tiles: QuantizedWeight) -> Tensor:
    """The codes of `tiles`, which is `in_tiles(weight)`. A write to them reaches the weight."""
    if tiles is weight or weight.is_meta:
        return tiles._packed
    alias = like(weight, parts_of(weight), WEIGHT)
    return LinkedCopy.of(
        tiles._packed,
        read=lambda: in_tiles(alias)._packed,
        write=lambda packed, _: alias.copy_(from_tiles(packed, alias._layout, alias.dtype)),
    )


def zeros(
    layout: Any, device: torch.device, dtype: torch.dtype, stack: Any = ()
) -> QuantizedWeight:
    on = device if device.type == "meta" else "cpu"
    packed = torch.zeros(*stack, *layout.shape, dtype=torch.uint8, device=on)
    return repacked(from_tiles(packed, layout, dtype), device)
