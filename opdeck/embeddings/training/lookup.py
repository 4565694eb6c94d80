"""The lookup in trainable tables, as an autograd function."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.torch_internals import (
    accumulates,
    direct_apply,
    is_full_backward,
    is_transformed,
)
from opdeck.embeddings.plan import POOLINGS
from opdeck.op_builder.checks import refusal
from opdeck.ops.embedding_training.operators import pool

from .backward_pass import current_pass, is_in_backward
from .requests import by_feature, check_request
from .row_gradients import LookupGradient, RowGradient, sparse_gradients, split_by_feature


class Stepping(NamedTuple):
    """For a lookup whose gradient goes straight to the step."""

    trains: Sequence[bool]  # for each table
    is_wrapped: bool = False  # the request is checked, and `updates` is the only parameter
    after_step: Callable[[], None] | None = None


class Lookup(torch.autograd.Function):
    """Takes the module, a `Stepping`, the request and `updates`.

    With None for the `Stepping`, the tables follow, and autograd gets their sparse gradients.
    """

    @staticmethod
    def forward(ctx: Any, module: Any, stepping: Stepping | None, *tensors: Any) -> Tensor:
        indices, offsets, scales, ctx.updates, *_ = tensors
        ctx.module, ctx.stepping, ctx.tables = module, stepping, module._tables()
        ctx.features, ctx.pooling = list(module.feature_table_map), POOLINGS.index(module.pooling)
        result, is_bad = pool(ctx.tables, ctx.features, indices, offsets, scales, ctx.pooling)
        if not (stepping and stepping.is_wrapped) and is_bad:
            check_request(ctx.tables, ctx.features, indices, offsets)
            raise refusal("indices or offsets changed during the lookup")
        # A checkpoint is recomputing. Its nested pass may end on another device's thread, from
        # which the pass around it cannot be found.
        ctx.outer = weakref.ref(current_pass()) if stepping and is_in_backward() else None
        rows = None
        if ctx.needs_input_grad[4]:  # an earlier backward pass may change them before this one
            owned = by_feature(ctx.features, indices, offsets)
            rows = torch.cat([ctx.tables[table][own].flatten() for table, own in owned])
        ctx.save_for_backward(indices, offsets, scales, rows)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_undifferentiated if torch.is_grad_enabled() else _gradients)(ctx, grad)


def look_up(
    module: object,
    stepping: Stepping | None,
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    *leaves: Tensor,
) -> Tensor:
    if scales is not None and scales.dtype is torch.float64:
        scales = scales.float()
    apply = Lookup.apply if is_transformed() else _apply
    return apply(module, stepping, indices, offsets, scales, *leaves)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, offsets, scales, rows = ctx.saved_tensors
    gradient = RowGradient(grad, ctx.features, indices, offsets, scales, ctx.pooling)
    for_tables = []
    if ctx.stepping is None:
        for_tables = sparse_gradients(gradient, ctx.tables, ctx.needs_input_grad[6:])
    elif ctx.stepping.is_wrapped:
        if ctx.needs_input_grad[5] and accumulates(ctx.next_functions[-1][0]):
            _gather(ctx, gradient, ctx.stepping.trains)
    else:
        _serve_the_pass(ctx, gradient)
    for_scales = None
    if rows is not None:
        for_scales = _for_scales(gradient, ctx.tables, rows).to(scales.dtype)
    for_updates = torch.empty_like(ctx.updates) if ctx.needs_input_grad[5] else None
    return None, None, None, None, for_scales, for_updates, *for_tables


_apply = direct_apply(Lookup)
_undifferentiated = torch.autograd.function.once_differentiable(_gradients)


def _serve_the_pass(ctx: Any, gradient: RowGradient) -> None:
    """Does for the tables what autograd would, if it had an edge to each."""
    pairs = zip(ctx.stepping.trains, ctx.tables, strict=True)
    trains = [was_trained and table.requires_grad for was_trained, table in pairs]
    if is_full_backward():
        _gather(ctx, gradient, trains)
    elif (asked := current_pass().asked.get(ctx.module)) is not None:
        trains = [own and number in asked.numbers for number, own in enumerate(trains)]
        if asked.is_accumulated:
            _gather(ctx, gradient, trains)
        else:
            with torch.set_grad_enabled(asked.creates_graph):
                grads = sparse_gradients(gradient, ctx.tables, trains)
            pairs = zip(ctx.tables, grads, strict=True)
            asked.gradients += [(table, grad) for table, grad in pairs if grad is not None]


def _gather(ctx: Any, gradient: RowGradient, trains: Sequence[bool]) -> None:
    if not any(trains):
        return
    outer = ctx.outer and ctx.outer()
    gathered = (outer if outer and outer.is_open else current_pass()).gathered[ctx.module]
    gathered.lookups.append(LookupGradient(gradient, ctx.tables, trains))
    if ctx.stepping.after_step:
        gathered.after_step.append(ctx.stepping.after_step)


def _for_scales(gradient: RowGradient, tables: Sequence[Tensor], rows: Tensor) -> Tensor:
    grads = [part.per_index() for part in split_by_feature(gradient._replace(scales=None), tables)]
    pairs = zip(grads, rows.split([grad.numel() for grad in grads]), strict=True)
    return torch.cat([(grad * own.view(grad.shape)).sum(1) for grad, own in pairs])
