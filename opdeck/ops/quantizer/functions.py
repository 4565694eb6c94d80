"""The quantizer's public functions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import is_transformed
from opdeck.op_builder.checks import require

from . import operators, sharding
from .tensor import QuantizedTensor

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
    data, scale, offset = operators.quantize(
        x.detach(), *_arguments(x, bits, group_size, symmetric, stochastic, packed=True)
    )
    return QuantizedTensor(
        data, scale, None if symmetric else offset, bits, group_size, x.shape, x.dtype
    )


def dequantize(q: QuantizedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values that `q` stands for, in `dtype` or else the dtype it was made from."""
    is_quantized = isinstance(q, QuantizedTensor)
    require(is_quantized, "dequantize takes a QuantizedTensor, not ", type(q).__name__)
    require(q.data.shape[:-1] == q.shape[:-1], "data does not have the rows of shape ", q.shape)
    operator = operators.dequantize
    run: Callable[..., Tensor] = (
        partial(sharding.dequantize, operator) if is_dtensor(q.data) else operator
    )
    format = (q.bits, _group_size(q.bits, q.group_size), q.shape[-1], q.symmetric)
    return run(q.data, q.scale, q.offset, *format, dtype or q.dtype)


def fake_quantize(
    x: Tensor,
    bits: int = 8,
    group_size: int | None = None,
    *,
    symmetric: bool = True,
    stochastic: bool = False,
) -> Tensor:
    """`dequantize(quantize(x))` in one pass. The gradient passes straight through."""
    return operators.fake_quantize(x, *_arguments(x, bits, group_size, symmetric, stochastic))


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
    if (x.requires_grad and torch.is_grad_enabled()) or is_transformed() or is_dtensor(x):
        return x.copy_(operators.fake_quantize(x, *arguments))
    operators.fake_quantize_(x, *arguments)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(x)
    return x


def _arguments(
    x: Tensor,
    bits: int,
    group_size: int | None,
    symmetric: bool,
    stochastic: bool,
    packed: bool = False,
) -> tuple[Tensor | None, int, int, bool]:
    size = _group_size(bits, group_size)
    # The seed comes from the device's own generator, so torch.manual_seed governs it.
    seed = torch.randint(2**32, (2,), device=x.device) if stochastic else None
    if seed is not None and is_dtensor(x):
        seed = sharding.seed_for_shards(seed, x, size, bits if packed else None)
    return seed, bits, size, bool(symmetric)


def _group_size(bits: int, group_size: int | None) -> int:
    """Also refuses what the operators' schemas could not take for integers."""
    require(isinstance(bits, int) and bits in (2, 4, 8), "bits must be 2, 4 or 8, not ", bits)
    if group_size is None:
        return WHOLE_ROW
    is_count = isinstance(group_size, int) and not isinstance(group_size, bool) and group_size > 0
    require(is_count, "group_size must be a positive integer or None, not ", group_size)
    return min(group_size, WHOLE_ROW)
