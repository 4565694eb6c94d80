"""The lookup in trainable tables, as an autograd function."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from opdeck._utils.torch_internals import (
    accumulates,
    assert_async,
    direct_apply,
    is_full_backward,
    is_transformed,
)
from opdeck.embeddings.plan import POOLINGS
from opdeck.op_builder.checks import refusal
from opdeck.op_builder.contract.target import target_for
from opdeck.ops.embedding_training.operators import pool

from .backward_pass import BackwardPass, FusedTables, current_pass, is_in_backward
from .requests import by_feature, check_request
from .row_gradients import LookupGradient, RowGradient, sparse_gradients, split_by_feature

_SCALES, _UPDATES, _FIRST_TABLE = 4, 5, 6  # positions among the function's inputs


class FusedStep(NamedTuple):
    """Marks a lookup whose gradient goes to the fused optimizer, and not to autograd."""

    trains: Sequence[bool]  # whether each table is trained
    # Set by sharded and cached tables, which validate requests and have no parameter but `updates`.
    is_wrapped: bool = False
    after_step: Callable[[], None] | None = None


class _Context(Protocol):
    module: FusedTables
    fused_step: FusedStep | None
    tables: list[Tensor]
    updates: Tensor
    features: list[int]
    pooling: int
    outer: "weakref.ref[BackwardPass] | None"

    # autograd's own
    needs_input_grad: tuple[bool, ...]
    next_functions: tuple[tuple[Node, int], ...]
    saved_tensors: tuple[Tensor, Tensor, Tensor | None, Tensor | None]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


class Lookup(torch.autograd.Function):
    """If `fused_step` is None, `tables` are inputs, and autograd gets their sparse gradients."""

    @staticmethod
    def forward(
        ctx: _Context,
        module: FusedTables,
        fused_step: FusedStep | None,
        indices: Tensor,
        offsets: Tensor,
        scales: Tensor | None,
        updates: Tensor,
        *tables: Tensor,
    ) -> Tensor:
        ctx.module, ctx.fused_step, ctx.updates = module, fused_step, updates
        ctx.tables = read = module._tables()
        ctx.features = features = list(module.feature_table_map)
        ctx.pooling = pooling = POOLINGS.index(module.pooling)
        result, is_bad = pool(read, features, indices, offsets, scales, pooling)
        is_checked = fused_step and fused_step.is_wrapped
        if not is_checked and (is_bad if is_bad.is_cpu else _read_or_assert(is_bad)):
            check_request(read, features, indices, offsets)
            raise refusal("indices or offsets changed during the lookup")
        # Inside a backward pass, a checkpoint is recomputing. Its nested pass may end on another
        # device's thread, which cannot find the outer pass, so remember that one here.
        ctx.outer = weakref.ref(current_pass()) if fused_step and is_in_backward() else None
        rows = None
        if scales is not None and ctx.needs_input_grad[_SCALES]:
            # An earlier backward pass may change the rows before this one.
            owned = by_feature(features, indices, offsets)
            rows = torch.cat([read[table][own].flatten() for table, own in owned])
        ctx.save_for_backward(indices, offsets, scales, rows)
        return result

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (_undifferentiated if torch.is_grad_enabled() else _gradients)(ctx, grad)


def look_up(
    module: FusedTables,
    fused_step: FusedStep | None,
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    *leaves: Tensor,
) -> Tensor:
    if scales is not None and scales.dtype is torch.float64:
        scales = scales.float()
    apply = Lookup.apply if is_transformed() else _apply
    return apply(module, fused_step, indices, offsets, scales, *leaves)


def _read_or_assert(is_bad: Tensor) -> bool:
    """Reading the flag waits for the device. A captured graph cannot, so it asserts instead."""
    if not target_for(is_bad.device.type).is_capturing():
        return bool(is_bad)
    assert_async(~is_bad, "opdeck: an embedding index or offset is out of range")
    return False


def _gradients(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, offsets, scales, rows = ctx.saved_tensors
    fused_step, is_needed = ctx.fused_step, ctx.needs_input_grad
    gradient = RowGradient(grad, ctx.features, indices, offsets, scales, ctx.pooling)
    for_tables = []
    if fused_step is None:
        for_tables = sparse_gradients(gradient, ctx.tables, is_needed[_FIRST_TABLE:])
    elif not fused_step.is_wrapped:
        _route_gradient(ctx, gradient, fused_step.trains)
    elif is_needed[_UPDATES] and accumulates(ctx.next_functions[-1][0]):
        _gather(ctx, gradient, fused_step.trains, fused_step.after_step)
    for_scales = None
    if rows is not None and scales is not None:
        for_scales = _for_scales(gradient, ctx.tables, rows).to(scales.dtype)
    for_updates = torch.empty_like(ctx.updates) if is_needed[_UPDATES] else None
    return None, None, None, None, for_scales, for_updates, *for_tables


_apply = direct_apply(Lookup)
_undifferentiated = torch.autograd.function.once_differentiable(_gradients)


def _route_gradient(ctx: _Context, gradient: RowGradient, trained: Sequence[bool]) -> None:
    """Does for the tables what autograd would do if its graph had an edge to each."""
    trains = [was and table.requires_grad for was, table in zip(trained, ctx.tables, strict=True)]
    if is_full_backward():
        _gather(ctx, gradient, trains)
    elif (inputs := current_pass().inputs.get(ctx.module)) is not None:
        trains = [own and number in inputs.numbers for number, own in enumerate(trains)]
        if inputs.is_accumulated:
            _gather(ctx, gradient, trains)
        else:
            with torch.set_grad_enabled(inputs.creates_graph):
                grads = sparse_gradients(gradient, ctx.tables, trains)
            pairs = zip(ctx.tables, grads, strict=True)
            inputs.gradients += [(table, grad) for table, grad in pairs if grad is not None]


def _gather(
    ctx: _Context,
    gradient: RowGradient,
    trains: Sequence[bool],
    after_step: Callable[[], None] | None = None,
) -> None:
    if not any(trains):
        return
    outer = ctx.outer() if ctx.outer else None
    gathered = (outer if outer and outer.is_open else current_pass()).gathered[ctx.module]
    gathered.lookups.append(LookupGradient(gradient, ctx.tables, trains))
    if after_step:
        gathered.after_step.append(after_step)


def _for_scales(gradient: RowGradient, tables: Sequence[Tensor], rows: Tensor) -> Tensor:
    grads = [part.per_index() for part in split_by_feature(gradient._replace(scales=None), tables)]
    pairs = zip(grads, rows.split([grad.numel() for grad in grads]), strict=True)
    return torch.cat([(grad * own.view(grad.shape)).sum(1) for grad, own in pairs])
