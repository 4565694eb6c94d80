"""The quantizer's public functions."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import is_transformed
from opdeck.op_builder.checks import require

from . import operators, reference, sharding

# Represents `group_size=None`. Unlike the width, it stays a constant under dynamic shapes.
WHOLE_ROW = 2**62


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """The result of `quantize`. A value is `code * scale + offset`.

    Attributes:
        data: The packed codes, as uint8 `[..., ceil(width * bits / 8)]`. Each row starts on a byte,
            with its first code in the low bits. Symmetric codes are two's complement, and
            asymmetric ones unsigned.
        scale: fp32 `[..., groups]`.
        offset: Like `scale`, or None if the quantization is symmetric.
        shape: The original tensor's shape.
        dtype: The original tensor's dtype.
    """

    data: Tensor
    scale: Tensor
    offset: Tensor | None
    bits: int
    group_size: int | None
    shape: torch.Size
    dtype: torch.dtype

    @property
    def symmetric(self) -> bool:
        return self.offset is None

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.data, self.scale, self.offset) if t is not None)

    def codes(self) -> Tensor:
        """The unpacked codes as int32, in the original shape."""
        return reference.unpack(self.data, self.bits, self.shape[-1], self.symmetric)

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        device = torch.device(device)
        offset = None if self.offset is None else self.offset.to(device)
        return replace(self, data=self.data.to(device), scale=self.scale.to(device), offset=offset)


def quantize(
    x: Tensor,
    bits: int = 8,
    group_size: int | None = None,
    *,
    symmetric: bool = True,
    stochastic: bool = False,
) -> QuantizedTensor:
    """Quantizes a tensor to 2, 4 or 8 bits, in groups along its last dimension.

    Ties round to even, and every kernel gives the same codes. A NaN or an infinity makes its own
    group NaN and touches no other. So does an asymmetric group whose `max - min` overflows fp32.

    Args:
        x: A float tensor or DTensor, with at least one dimension.
        bits: 2, 4 or 8.
        group_size: How many values share a scale, or None for the whole row. The last group may be
            shorter. On the CPU, one group runs on one thread.
        symmetric: If true, the scale is `absmax / (2**(bits - 1) - 1)`. If false, it is
            `(max - min) / (2**bits - 1)`, and the offset is `min`.
        stochastic: Round up or down at random, without bias. It follows `torch.manual_seed`. Each
            shard of a DTensor draws its own noise, and replicas share a seed by a small broadcast.
    """
    data, scale, offset = operators.quantize(
        x.detach(), *_arguments(x, bits, group_size, symmetric, stochastic, packed=True)
    )
    return QuantizedTensor(
        data, scale, None if symmetric else offset, bits, group_size, x.shape, x.dtype
    )


def dequantize(q: QuantizedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the float values of `q`, in `dtype` or else in the original tensor's dtype."""
    is_quantized = isinstance(q, QuantizedTensor)
    require(is_quantized, "dequantize takes a QuantizedTensor, not ", type(q).__name__)
    require(q.data.shape[:-1] == q.shape[:-1], "data does not have the rows of shape ", q.shape)
    scheme = (q.bits, _group_size(q.bits, q.group_size), q.shape[-1], q.symmetric)
    args: tuple[Any, ...] = (q.data, q.scale, q.offset, *scheme, dtype or q.dtype)
    if is_dtensor(q.data):
        return sharding.dequantize(operators.dequantize, *args)
    return operators.dequantize(*args)


def fake_quantize(
    x: Tensor,
    bits: int = 8,
    group_size: int | None = None,
    *,
    symmetric: bool = True,
    stochastic: bool = False,
) -> Tensor:
    """`dequantize(quantize(x))` in one pass. Its gradient is the straight-through estimator."""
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
