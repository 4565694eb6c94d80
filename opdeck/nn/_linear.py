"""A linear layer and an embedding over one packed int8 or int4 weight."""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck.ops.linear._fitting import quantize_weight
from opdeck.ops.linear._functions import apply_weight, choose_layout, dequantize_weight
from opdeck.ops.linear._layout import Layout

from ._weight_view import WeightView

FORMAT_VERSION = 1

_weight_rows = torch.ops.opdeck.weight_rows.default


class _PackedModule(nn.Module):
    """Holds `packed`, and stores beside it a `format` tensor: the version, then the layout."""

    def __init__(self, layout: Layout, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._layout = layout
        # A parameter, since `.to(device)` keeps shared parameters shared and splits shared buffers.
        packed = torch.zeros(layout.shape, dtype=torch.uint8, device=device)
        self.packed = nn.Parameter(packed, requires_grad=False)
        self._dtype = dtype or torch.get_default_dtype()

    @property
    def bits(self) -> int:
        return self._layout.bits

    @property
    def group_size(self) -> int:
        return self._layout.group_size

    @property
    def weight(self) -> Tensor:
        """The float weight, read-only. Its shape and dtype cost nothing; values are dequantized."""
        if torch.compiler.is_compiling():
            return self.dequantize()
        return WeightView(self.packed, self._layout, self._dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float matrix that the packed weight stands for."""
        return dequantize_weight(self.packed, self._layout, dtype or self._dtype)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        for parameter in self.parameters():
            if parameter.is_floating_point():
                parameter.requires_grad_(requires_grad)
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.packed.device)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}format"] = torch.tensor([FORMAT_VERSION, *self._layout], device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = state_dict.pop(f"{prefix}format", None)
        if problem := self._problem_with(state_dict, prefix, stored):
            error_msgs.append(f"{prefix}packed: {problem}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _problem_with(self, state_dict: dict[str, Any], prefix: str, stored: Any) -> str | None:
        if f"{prefix}packed" not in state_dict:
            return None
        if stored is None or stored.dim() != 1 or not len(stored):
            return "its 'format' tensor is missing or damaged"
        version, *layout = stored.tolist()
        if version != FORMAT_VERSION:
            return f"it has format version {version}, and this opdeck reads {FORMAT_VERSION}"
        if layout != list(self._layout):
            return f"it was stored as {layout}, but the module has {self._layout}"
        for name, own in self.named_parameters():
            given = state_dict.get(prefix + name, own)
            if given.shape != own.shape or (own is self.packed and given.dtype != own.dtype):
                found, wanted = (f"{t.dtype} {list(t.shape)}" for t in (given, own))
                return f"{name} is {found}, not {wanted}"
        return None


class QuantizedLinear(_PackedModule):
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
        super().__init__(choose_layout(out_features, in_features, bits, group_size), device, dtype)
        self.in_features, self.out_features = in_features, out_features
        zeros = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype))
        self.register_parameter("bias", zeros if bias else None)

    @classmethod
    def from_float(
        cls, linear: nn.Module, bits: int = 8, group_size: int | None = None
    ) -> "QuantizedLinear":
        """Quantize an `nn.Linear` or a transformers `Conv1D`, which stays as it is.

        With no `group_size`, int8 has a scale for each row and int4 one for each 32 values.
        """
        weight, bias = float_weight(linear), linear.bias
        out_features, in_features = weight.shape
        layer = cls(
            in_features,
            out_features,
            bias=False,
            bits=bits,
            group_size=group_size,
            device="meta",
            dtype=weight.dtype,
        )
        layer.packed = nn.Parameter(quantize_weight(weight, layer._layout), requires_grad=False)
        if isinstance(bias, Tensor):
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return nn.functional.linear(input, self.dequantize(), self.bias)
        return apply_weight(input, self.packed, self.bias, self._layout)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, bits={self.bits}, group_size={self.group_size}"
        )


class QuantizedEmbedding(_PackedModule):
    """Looks rows up in the packed weight of the `QuantizedLinear` that it is tied to."""

    def __init__(self, head: QuantizedLinear) -> None:
        super().__init__(head._layout, "meta", head._dtype)
        self.packed = head.packed
        self.num_embeddings, self.embedding_dim = head.out_features, head.in_features

    def forward(self, input: Tensor) -> Tensor:
        return _weight_rows(self.packed, input, self._dtype, *self._layout)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}"


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, which stores its weight transposed."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def float_weight(linear: nn.Module) -> Tensor:
    """The layer's weight as [out_features, in_features]."""
    if not isinstance(linear, nn.Linear) and not is_conv1d(linear):
        raise TypeError(f"expected an nn.Linear or a Conv1D, not {type(linear).__name__}")
    weight: Any = linear.weight
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"the weight must be float32, bfloat16 or float16, not {weight.dtype}")
    return weight.t() if is_conv1d(linear) else weight
