"""The two operators and their checks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require
from opdeck.ops.embedding.layout import NONE
from opdeck.ops.embedding.operators import batch_size

from . import reference
from .reference import MAX_WIDTH, RULES

_REQUEST = "int[] features, Tensor indices, Tensor offsets, Tensor? scales, int pooling"


def _shape(
    tables: Sequence[Tensor],
    features: Sequence[int],
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    pooling: int,
) -> tuple[int, int]:
    """Checks the tables and the request, and returns the shape of the lookup's result."""
    require(len(tables) > 0 and len(features) > 0, "there must be a table and a feature")
    require(0 <= pooling <= NONE, "pooling must be 0, 1 or 2")
    for table in tables:
        check_floats(table, "a table")
        check_dtype(table, tables[0].dtype, "a table")
        fits = table.dim() == 2 and table.is_contiguous() and table.shape[0] > 0
        require(
            fits and 0 < table.shape[1] <= MAX_WIDTH,
            f"a table must be contiguous, with a row and from 1 to {MAX_WIDTH} columns",
        )
    require(all(0 <= t < len(tables) for t in features), "a feature has no table")
    batch = batch_size(len(features), indices, offsets, scales, pooling != NONE)
    require(indices.shape[0] < 2**31, "a call takes fewer than 2**31 indices")
    widths = [tables[number].shape[1] for number in features]
    if pooling != NONE:
        return batch, sum(widths)
    require(all(w == widths[0] for w in widths), "without pooling, all tables need one width")
    return indices.shape[0], widths[0]


def _pooled(
    tables: Sequence[Tensor],
    features: Sequence[int],
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    pooling: int,
) -> list[Output]:
    shape = _shape(tables, features, indices, offsets, scales, pooling)
    dtype = torch.promote_types(tables[0].dtype, torch.float32)
    return [Output(shape, dtype), Output((), torch.bool)]


def _updated(
    tables: Sequence[Tensor],
    moments: Sequence[Tensor],
    steps: Tensor,
    grad: Tensor,
    features: Sequence[int],
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    pooling: int,
    rule: int,
    *settings: float,
) -> None:
    check_shape(grad, _shape(tables, features, indices, offsets, scales, pooling), "grad")
    check_floats(grad, "grad")
    check_dtype(steps, torch.int64, "steps")
    check_shape(steps, (), "steps")
    require(0 <= rule < len(RULES), "there is no rule number ", rule)
    shapes = reference.moment_shapes(tables, rule)
    require(len(moments) == len(shapes), "this rule takes ", len(shapes), " moments")
    for moment, shape in zip(moments, shapes, strict=True):
        check_dtype(None if moment.dtype is torch.float64 else moment, torch.float32, "a moment")
        check_shape(moment, shape, "a moment")
        require(moment.is_contiguous(), "a moment must be contiguous")


pool = Operator(
    f"pool_rows(Tensor[] tables, {_REQUEST}) -> (Tensor, Tensor)",
    outputs=_pooled,
    reference=reference.pool_rows,
)
update = Operator(
    "update_rows_(Tensor(a!)[] tables, Tensor(b!)[] moments, Tensor(c!) steps, Tensor grad,"
    f" {_REQUEST}, int rule, float lr, float eps, float decay, float beta1, float beta2) -> ()",
    outputs=_updated,
    reference=reference.update_rows_,
)


class EmbeddingTrainingBuilder(OpBuilder):
    """Lookups in float tables, and the fused optimizer step on the rows that they read.

    A request has the layout of `embedding_lookup`'s. `features` has each feature's table, and
    `scales` the per-sample weights.

    `pool_rows` returns the result in fp32, and whether an index or an offset was bad. In that case
    the result is unspecified, and `update_rows_` changes nothing.

    `update_rows_` sums each row's gradients, updates the row once, and increments `steps`. `rule`
    numbers SGD, Adagrad, row-wise Adagrad and Adam from 0. `moments` has the first moment of each
    table, then the second of each. 16-bit rows are rounded stochastically, with a hash of `steps`
    and the value's position as the noise.
    """

    NAME = "embedding_training"
    sources = ("cpu/kernel.cpp",)
    operators = (pool, update)
