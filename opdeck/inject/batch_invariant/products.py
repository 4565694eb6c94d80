"""Float matrix products that give a row the same bits in any batch.

torch's own change their order of summation with the number of rows.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.torch_internals import function_modes, grouped_product
from opdeck.graphs.modes import is_plain_inference
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.float_linear.operators import FloatLinearBuilder, float_linear

from .gates import BatchInvariantGates, Substitute, is_on_host, is_plain_float


def _product(x: object, weight: Tensor, bias: object, ends: Tensor | None = None) -> Tensor | None:
    """Wrong arguments are left to torch, so that the error is its own."""
    if not is_plain_float(x) or x.dtype is not weight.dtype or x.shape[-1:] != weight.shape[-1:]:
        return None
    if bias is not None and not (
        is_plain_float(bias) and bias.dtype is x.dtype and bias.shape == weight.shape[:-1]
    ):
        return None
    if not has_kernel(FloatLinearBuilder, float_linear.name, "cpu"):
        return None
    return float_linear(x, weight, bias, ends)


def _linear(
    x: object = None, weight: object = None, /, bias: object = None, **others: object
) -> Tensor | None:
    if others or not is_plain_float(weight) or weight.dim() != 2:
        return None
    return _product(x, weight, bias)


def _matmul(x: object = None, y: object = None, /, **others: object) -> Tensor | None:
    """For a matrix on either side of a batch. Of two matrices, a parameter is the weight."""
    if others or not is_plain_float(x) or not is_plain_float(y) or y.dim() < 2:
        return None
    if x.dim() == 2 and (y.dim() > 2 or (type(x) is not Tensor and type(y) is Tensor)):
        product = _product(y.mT, x, None)
        return None if product is None else product.mT.contiguous()
    return _product(x, y.T, None) if y.dim() == 2 else None


def _addmm(*args: object, **others: object) -> Tensor | None:
    if others or len(args) != 3:
        return None
    bias, x, y = args
    if not (is_plain_float(x) and is_plain_float(y) and x.dim() == y.dim() == 2):
        return None
    return _product(x, y.T, bias)


def _grouped(*args: object, offs: object = None, **others: object) -> Tensor | None:
    """`grouped_mm`, as a mixture of experts calls it on rows that are sorted by expert."""
    if len(args) != 2 or any(value is not None for value in others.values()):
        return None
    x, stack = args
    if not (is_plain_float(x) and is_plain_float(stack) and (x.dim(), stack.dim()) == (2, 3)):
        return None
    if type(offs) is not Tensor or offs.dtype is not torch.int32 or offs.shape != stack.shape[:1]:
        return None
    return _product(x, stack.mT, None, offs)


class BatchInvariantMode(BatchInvariantGates):
    substitutes: ClassVar[Mapping[object, Substitute]] = {
        **BatchInvariantGates.substitutes,
        torch.matmul: _matmul,
        Tensor.matmul: _matmul,
        Tensor.__matmul__: _matmul,
        F.linear: _linear,
        torch.addmm: _addmm,
        grouped_product: _grouped,
    }


def batch_invariant_mode() -> AbstractContextManager[object]:
    """The mode, unless it is on already."""
    is_on = BatchInvariantMode in map(type, function_modes())
    return nullcontext() if is_on else BatchInvariantMode()


def invariant_mode_for(*inputs: object) -> AbstractContextManager[object]:
    """The mode, if it would replace anything in a call with these."""
    return batch_invariant_mode() if is_plain_inference() and is_on_host(inputs) else nullcontext()
