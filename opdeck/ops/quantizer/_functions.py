"""The quantizer's public functions."""

from typing import Any

import torch
from torch import Tensor

from opdeck.ops._gradients import is_differentiated, is_transformed

from ._tensor import QuantizedTensor

_quantize = torch.ops.opdeck.quantize.default
_dequantize = torch.ops.opdeck.dequantize.default
_fake_quantize = torch.ops.opdeck.fake_quantize.default
_fake_quantize_ = torch.ops.opdeck.fake_quantize_.default

_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# Stands for `group_size=None`. Unlike the width, it stays a constant under dynamic shapes.
WHOLE_ROW = 2**62


def quantize(
    x: Tensor,
    bits: int = 8,
    group_size: int | None = None,
    *,
    symmetric: bool = True,
    stochastic: bool = False,
) -> QuantizedTensor:
    """Quantize runs of `group_size` values along the last dimension (None: whole rows)."""
    data, scale, offset = _quantize(
        x.detach(), *_arguments(x, bits, group_size, symmetric, stochastic, packed=True)
    )
    return QuantizedTensor(
        data, scale, None if symmetric else offset, bits, group_size, x.shape, x.dtype
    )


def dequantize(q: QuantizedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values that `q` stands for, in `dtype` or else the dtype it was made from."""
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"dequantize takes a QuantizedTensor, not {type(q).__name__}")
    dtype = dtype or q.dtype
    _check_dtype(dtype, "dtype")
    size = _check_format(q.bits, q.group_size)
    width = q.shape[-1]
    _check_last(q, q.data, (width * q.bits + 7) // 8, "data")
    _check_last(q, q.scale, (width + size - 1) // size, "scale")
    if q.offset is not None:
        _check_last(q, q.offset, q.scale.shape[-1], "offset")
    operator = _sharding().dequantize if _is_dtensor(q.data) else _dequantize
    return operator(q.data, q.scale, q.offset, q.bits, size, width, q.offset is None, dtype)


def fake_quantize(
    x: Tensor,
    bits: int = 8,
    group_size: int | None = None,
    *,
    symmetric: bool = True,
    stochastic: bool = False,
) -> Tensor:
    """`dequantize(quantize(x))` in one pass. The gradient passes straight through."""
    arguments = _arguments(x, bits, group_size, symmetric, stochastic)
    if is_differentiated(x):
        return _straight_through(x, *arguments)
    return _fake_quantize(x, *arguments)


def fake_quantize_(
    x: Tensor,
    bits: int = 8,
    group_size: int | None = None,
    *,
    symmetric: bool = True,
    stochastic: bool = False,
) -> Tensor:
    """`fake_quantize` in place. Returns `x`."""
    arguments = _arguments(x, bits, group_size, symmetric, stochastic)
    # copy_ brings autograd's rules for writes, and DTensor's.
    if is_differentiated(x) or _is_dtensor(x):
        return x.copy_(_straight_through(x, *arguments))
    _fake_quantize_(x, *arguments)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(x)
    return x


def _straight_through(x: Tensor, *arguments: Any) -> Tensor:
    if is_transformed():  # the second term is zero, and carries the derivatives
        return _fake_quantize(x.detach(), *arguments) + (x - x.detach())
    return _StraightThrough.apply(x, *arguments)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        return _fake_quantize(x, *arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0], None, None, None, None


def _arguments(
    x: Tensor,
    bits: int,
    group_size: int | None,
    symmetric: bool,
    stochastic: bool,
    packed: bool = False,
) -> tuple[Tensor | None, int, int, bool]:
    _check_dtype(x.dtype, "x")
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension")
    size = _check_format(bits, group_size)
    # The seed comes from the device's own generator, so torch.manual_seed governs it.
    seed = torch.randint(2**32, (2,), device=x.device) if stochastic else None
    if stochastic and _is_dtensor(x):
        seed = _sharding().spread_seed(seed, x, size, bits if packed else None)
    return seed, bits, size, bool(symmetric)


def _is_dtensor(x: Tensor) -> bool:
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def _sharding() -> Any:
    from . import sharding  # late, since it imports DTensor

    return sharding


def _check_dtype(dtype: torch.dtype, name: str) -> None:
    if dtype not in _FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {dtype}")


def _check_format(bits: int, group_size: int | None) -> int:
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, not {bits!r}")
    if group_size is None:
        return WHOLE_ROW
    if not isinstance(group_size, int) or isinstance(group_size, bool) or group_size < 1:
        raise ValueError(f"group_size must be a positive integer or None, not {group_size!r}")
    return min(group_size, WHOLE_ROW)


def _check_last(q: QuantizedTensor, part: Tensor, size: int, name: str) -> None:
    if part.shape != (*q.shape[:-1], size):
        raise ValueError(f"{name} must have shape {[*q.shape[:-1], size]}, not {list(part.shape)}")
