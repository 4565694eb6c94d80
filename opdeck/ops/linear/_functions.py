"""The linear op's public functions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opdeck.ops._gradients import is_transformed, needs_backward

from ._fitting import quantize_weight
from ._layout import BLOCK, Layout

_quantized_linear = torch.ops.opdeck.quantized_linear.default
_weight_rows = torch.ops.opdeck.weight_rows.default


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A linear layer's weight as int8 or int4, in the order that the kernels read it."""

    data: Tensor
    out_features: int
    in_features: int
    bits: int
    group_size: int

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[out_features, in_features]` values that the codes stand for."""
        return dequantize_weight(self.data, _layout_of(self), dtype)


def pack_weight(weight: Tensor, bits: int = 8, group_size: int | None = None) -> PackedWeight:
    """Quantize an `[out_features, in_features]` weight.

    With no `group_size`, int8 has a scale for each row and int4 one for each 32 values.
    """
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(f"weight must be a float matrix, not {weight.dtype} {list(weight.shape)}")
    layout = choose_layout(weight.shape[0], weight.shape[1], bits, group_size)
    return PackedWeight(quantize_weight(weight, layout), *layout)


def quantized_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with `x` rounded to int8 in blocks of 32 on the way."""
    return apply_weight(x, weight.data, bias, _layout_of(weight))


def choose_layout(out_features: int, in_features: int, bits: int, group_size: int | None) -> Layout:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    if out_features < 1 or in_features < 1:
        raise ValueError(f"a weight of shape {[out_features, in_features]} has nothing to quantize")
    if group_size is None:
        group_size = in_features if bits == 8 else BLOCK
    if not isinstance(group_size, int) or group_size < 1:
        raise ValueError(f"group_size must be a positive integer or None, not {group_size!r}")
    return Layout(out_features, in_features, bits, min(group_size, in_features))


def apply_weight(x: Tensor, data: Tensor, bias: Tensor | None, layout: Layout) -> Tensor:
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if is_transformed():  # the second term is zero, and carries the derivatives
        y = _quantized_linear(x.detach(), data, None, *layout)
        y = y + (x - x.detach()) @ dequantize_weight(data, layout, x.dtype).T
        return y if bias is None else y + bias.to(y.dtype)
    if needs_backward(x, bias):
        return _WithGradient.apply(x, data, bias, *layout)
    return _quantized_linear(x, data, bias, *layout)


def dequantize_weight(data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    return _weight_rows(data, torch.arange(layout.out_features, device=data.device), dtype, *layout)


def _layout_of(weight: PackedWeight) -> Layout:
    return Layout(weight.out_features, weight.in_features, weight.bits, weight.group_size)


class _WithGradient(torch.autograd.Function):
    """The weight is frozen, and the gradient passes straight through the input's rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, bias: Tensor | None, *layout: int) -> Tensor:
        ctx.save_for_backward(data)
        ctx.layout = layout
        return _quantized_linear(x, data, bias, *layout)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (data,), (grad,) = ctx.saved_tensors, grads
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ dequantize_weight(data, Layout(*ctx.layout), grad.dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
        return grad_x, None, grad_bias, None, None, None, None
