"""A linear layer and an embedding over one `QuantizedWeight`."""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck._tensors import FLOAT_TYPES, is_conv1d
from opdeck.ops.linear import Layout, choose_layout

from ._weight import QuantizedWeight, from_tiles, look_up, multiply, repacked

FORMAT_VERSION = 1


class _QuantizedModule(nn.Module):
    """Its state dict has plain tensors, the same on every device: the weight as `packed` tiles,
    and `format`, which is the version and then the layout."""

    weight: QuantizedWeight
    # Where injection chose the scheme, a state dict may come from a release that chose another.
    _takes_stored_scheme = False

    @property
    def bits(self) -> int:
        return self.weight.bits

    @property
    def group_size(self) -> int:
        return self.weight.group_size

    @property
    def packed(self) -> Tensor:
        return self._in_tiles()._packed

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float matrix that the weight stands for."""
        return self.weight.dequantize(dtype)

    requires_grad_ = nn.Module.requires_grad_  # the weight stays frozen

    def register_parameter(self, name: str, param: Any) -> None:
        own = self._parameters.get(name) if name == "weight" else None
        is_quantized = isinstance(param, QuantizedWeight)
        if own is not None and not (is_quantized and param.shape == own.shape):
            raise TypeError(f"weight must be a QuantizedWeight of shape {list(own.shape)}")
        super().register_parameter(name, param)

    def _in_tiles(self) -> QuantizedWeight:
        weight = self.weight
        return weight if weight.packing == "tiles" else repacked(weight, torch.device("cpu"))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        weight, moved = self.weight, fn(self.weight)
        if not isinstance(moved, QuantizedWeight):  # to_empty
            moved = _zeros(weight._layout, moved.device, moved.dtype)
        if moved is not weight:
            weight.data = moved
        self._parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self.register_parameter("weight", weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (packed := state["_parameters"].pop("packed", None)) is not None:  # release bcdf629's
            weight = from_tiles(packed.detach(), state.pop("_layout"), state.pop("_dtype"))
            # Tied modules come with the same `packed`, which so hands the weight on.
            weight = vars(packed).setdefault("weight", nn.Parameter(weight))
            state["_parameters"] = {"weight": weight, **state["_parameters"]}
        super().__setstate__(state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (weight := self._in_tiles()).packing == "tiles":  # another scheme stays as it is
            del destination[f"{prefix}weight"]
            packed = weight._packed
            destination[f"{prefix}packed"] = packed if keep_vars else packed.detach()
            format = [FORMAT_VERSION, *weight._layout]
            destination[f"{prefix}format"] = torch.tensor(format, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        stored: Any
        stored, given = state_dict.pop(f"{prefix}format", None), state_dict.get(f"{prefix}weight")
        if f"{prefix}packed" in state_dict:
            if problem := self._problem_with(state_dict, prefix, stored):
                return errors.append(f"{prefix}packed: {problem}")
            packed, own = state_dict.pop(f"{prefix}packed"), self.weight
            if (layout := Layout(*stored[1:].tolist())) != own._layout:
                own.data = _zeros(layout, own.device, own.dtype)
            state_dict[f"{prefix}weight"] = from_tiles(packed.detach(), layout, own.dtype)
        elif given is not None and not isinstance(given, QuantizedWeight):
            rest[-2].append(f"{prefix}weight")  # a float layer's, which is unexpected here
            del state_dict[f"{prefix}weight"]
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if missing and f"{prefix}weight" in missing[-2:]:
            missing[missing.index(f"{prefix}weight")] = f"{prefix}packed"

    def _problem_with(self, state_dict: dict[str, Any], prefix: str, stored: Any) -> str | None:
        if stored is None or stored.dim() != 1 or not len(stored):
            return "its 'format' tensor is missing or damaged"
        (version, *layout), own = stored.tolist(), self.weight._layout
        if version != FORMAT_VERSION:
            return f"it has format version {version}, and this opdeck reads {FORMAT_VERSION}"
        if self._takes_stored_scheme and layout[2:] in ([4, 32], [8, 64], [8, own.in_features]):
            own = Layout(*own[:2], *layout[2:])
        if layout != list(own):
            return f"it was stored as {layout}, but the module has {own}"
        packed, bias = state_dict[f"{prefix}packed"], state_dict.get(f"{prefix}bias")
        if (packed.dtype, packed.shape) != (torch.uint8, own.shape):
            return f"packed is {packed.dtype} {list(packed.shape)}, not torch.uint8 {[*own.shape]}"
        if bias is not None and bias.shape != own[:1]:
            return f"bias is of shape {list(bias.shape)}, not {[own.out_features]}"
        return None


class QuantizedLinear(_QuantizedModule):
    """`nn.Linear` with a frozen int8 or int4 weight. Make one with `from_float`.

    The constructor gives a layer of zeros, to load a state dict into.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 8,
        group_size: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        layout = choose_layout(out_features, in_features, bits, group_size)
        zeros = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype))
        self.register_parameter("weight", nn.Parameter(_zeros(layout, zeros.device, zeros.dtype)))
        self.register_parameter("bias", zeros if bias else None)

    @classmethod
    def from_float(
        cls, linear: nn.Module, bits: int = 8, group_size: int | None = None
    ) -> "QuantizedLinear":
        """Quantize an `nn.Linear` or a transformers `Conv1D`, which stays as it is.

        With no `group_size`, int8 has a scale for each row and int4 one for each 32 values.
        """
        return cls._fitted(linear, bits, group_size, None)

    @classmethod
    def _fitted(
        cls, linear: nn.Module, bits: int, group_size: int | None, moments: Tensor | None
    ) -> "QuantizedLinear":
        if not isinstance(linear, nn.Linear) and not is_conv1d(linear):
            raise TypeError(f"expected an nn.Linear or a Conv1D, not {type(linear).__name__}")
        weight: Any = linear.weight.T if is_conv1d(linear) else linear.weight
        if weight.dtype not in FLOAT_TYPES:
            raise TypeError(f"the weight must be float32, bfloat16 or float16, not {weight.dtype}")
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        quantized = QuantizedWeight._fitted(weight.detach(), bits, group_size, moments)
        layer.register_parameter("weight", nn.Parameter(quantized))
        if isinstance(linear.bias, Tensor):
            layer.bias = nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return nn.functional.linear(input, self.dequantize(), self.bias)
        return multiply(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, bits={self.bits}, group_size={self.group_size}"
        )


class QuantizedEmbedding(_QuantizedModule):
    """Looks rows up in the weight of the `QuantizedLinear` that it is tied to."""

    def __init__(self, head: QuantizedLinear) -> None:
        super().__init__()
        self.weight = head.weight
        self.num_embeddings, self.embedding_dim = head.weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return look_up(self.weight, input)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}"


def _zeros(layout: Any, device: torch.device, dtype: torch.dtype) -> QuantizedWeight:
    on = device if device.type == "meta" else "cpu"
    packed = torch.zeros(layout.shape, dtype=torch.uint8, device=on)
    return repacked(from_tiles(packed, layout, dtype), device)
