"""The lookup operator."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import (
    Output,
    check_dtype,
    check_floats,
    check_indices,
    check_shape,
    require,
)
from opdeck.op_builder.contract.composite import Composite

from . import reference
from .layout import MAX_WIDTH, MEAN, NONE, SUM, Feature

T = TypeVar("T")

_REQUEST = (
    "Tensor weights, Tensor layout, Tensor? remapping, Tensor indices, Tensor offsets,"
    " Tensor? per_sample_weights"
)
_SIZES = "int pooling, int width, int max_width, ScalarType dtype"


def _looked_up(
    weights: Tensor,
    layout: Tensor,
    remapping: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    status: Tensor | None,
    pooling: int,
    width: int,
    max_width: int,
    dtype: torch.dtype,
) -> Output:
    _check_in_place(weights, torch.uint8, "weights")
    _check_in_place(remapping, torch.int32, "remapping")
    _check_in_place(status, torch.int64, "status")
    check_shape(status, (2,), "status")
    check_dtype(layout, torch.int64, "layout")
    require(
        layout.shape[1:] == (len(Feature._fields),) and layout.shape[0], "layout must be [F, 8]"
    )
    require(pooling in (SUM, MEAN, NONE), "pooling must be 0, 1 or 2")
    require(0 < max_width <= min(width, MAX_WIDTH), "max_width does not fit width")
    check_floats(dtype, "dtype")
    batch = batch_size(layout.shape[0], indices, offsets, per_sample_weights, pooling != NONE)
    return Output((indices.shape[0] if pooling == NONE else batch, width), dtype)


def batch_size(
    features: int, indices: Tensor, offsets: Tensor, weights: Tensor | None, pooled: bool
) -> int:
    """Checks a request's dtypes and shapes, and returns the number of bags of each feature."""
    for name, tensor in (("indices", indices), ("offsets", offsets)):
        _check_vector(tensor, name)
        check_indices(tensor, name)
    bags, count = offsets.shape[0] - 1, indices.shape[0]
    found = ("but has ", bags + 1, " for ", features, " features")
    fits = bags >= 0 and bags % features == 0
    require(fits, "offsets must have features * batch + 1 entries, ", *found)
    require(bags > 0 or count == 0, "there are indices, but offsets has no bag for them")
    if weights is not None:
        _check_vector(weights, "per_sample_weights")
        check_floats(weights, "per_sample_weights")
        require(pooled, "per_sample_weights need sum or mean pooling")
        require(weights.shape[0] == count, "per_sample_weights must have the shape of indices")
    return bags // features


def _check_vector(tensor: Tensor, name: str) -> None:
    require(tensor.dim() == 1, name, " must be 1-D, not ", tensor.dim(), "-D")


def _check_in_place(tensor: Tensor | None, dtype: torch.dtype, name: str) -> None:
    """For what is too large to copy, or is written."""
    if tensor is not None:
        _check_vector(tensor, name)
        check_dtype(tensor, dtype, name)
        require(tensor.is_contiguous(), name, " must be contiguous")


def _without_status(function: Callable[..., T]) -> Callable[..., T]:
    """Passes None for `status`, which follows the six tensors of the tables and the request."""
    return lambda *args: function(*args[:6], None, *args[6:])


lookup = Operator(
    f"embedding_lookup({_REQUEST}, Tensor(a!)? status, {_SIZES}) -> Tensor",
    outputs=_looked_up,
    reference=reference.embedding_lookup,
)
# Traced code calls this when there is no status: Inductor (torch 2.13) cannot lower a call whose
# only written argument is None. It may wait for the device, which a captured graph cannot.
lookup_or_raise = Composite(
    f"embedding_lookup_or_raise({_REQUEST}, {_SIZES}) -> Tensor",
    outputs=_without_status(_looked_up),
    reference=_without_status(lookup),
    tags=(torch.Tag.cudagraph_unsafe,),
)


class EmbeddingBuilder(OpBuilder):
    """`embedding_lookup` looks up F features in one call.

    - `weights` (uint8) holds every table, and `layout` (int64, a `layout.Feature` a row) says
      where. `remapping` (int32) holds every table's map from index to row; -1 is a pruned row.
    - Bag `b` of feature `f` is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`.
    - Pooled, the result is `[B, width]`, with the features side by side. A mean divides by the
      bag's whole length. Unpooled, it is `[len(indices), width]`, and all tables have that width.
    - `max_width` is the widest table's, so that a launch needs no value from a tensor.

    An index is bad if it is outside its table or its remapping, or is remapped to neither a row
    nor -1. A bag is bad unless `0 <= start <= end <= len(indices)`; the first must also start at 0
    and the last end at `len(indices)`.

    With a `status` (int64, 2), the operator adds the two counts to it and need never wait for the
    device. A bad index then adds nothing, like a pruned one. A bad bag gives zeros and its indices
    are not counted; unpooled, it does so for the whole call. Without a `status`, the first bad bag,
    or else the first bad index, raises an error.
    """

    NAME = "embedding"
    sources = ("cpu/kernel.cpp",)
    operators = (lookup, lookup_or_raise)
