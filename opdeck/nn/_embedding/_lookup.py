"""Where trainable tables meet autograd: the lookup, and a hook for any other use of a table."""

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._torch_internals import gradient_hooks, is_full_backward, use_of_gradient
from opdeck.op_builder.checks import refusal
from opdeck.ops.embedding_training import pool

from ._backward_pass import current_pass, is_in_backward
from ._plan import POOLINGS
from ._requests import by_feature, check_request
from ._row_gradients import RowGradient, sparse_gradients, split_by_feature

_BEFORE_TABLES = 6  # arguments of `Lookup`


class Wrapped(NamedTuple):
    """What cached or sharded tables say of a lookup in their inner module."""

    trains: Sequence[bool]  # for each table
    after_step: Callable[[], None] | None = None


class Lookup(torch.autograd.Function):
    """Takes the module, a `Wrapped` or None, the request, `updates`, and then the tables.

    A wrapper has checked the request, and passes no tables: its `updates` stands for them all.
    """

    @staticmethod
    def forward(ctx: Any, module: Any, wrapped: Wrapped | None, *tensors: Any) -> Tensor:
        indices, offsets, scales, ctx.updates, *tables = tensors
        ctx.module, ctx.wrapped, ctx.tables = module, wrapped, tables or module._tables()
        ctx.features, ctx.pooling = list(module.feature_table_map), POOLINGS.index(module.pooling)
        result, is_bad = pool(ctx.tables, ctx.features, indices, offsets, scales, ctx.pooling)
        if wrapped is None and is_bad:
            check_request(ctx.tables, ctx.features, indices, offsets)
            raise refusal("indices or offsets changed during the lookup")
        # A checkpoint is recomputing. Its nested pass may end on another device's thread, from
        # which the pass around it cannot be found.
        ctx.outer = weakref.ref(current_pass()) if is_in_backward() else None
        rows = None
        if ctx.needs_input_grad[4]:  # an earlier backward pass may change them before this one
            owned = by_feature(ctx.features, indices, offsets)
            rows = torch.cat([ctx.tables[table][own].flatten() for table, own in owned])
        ctx.save_for_backward(indices, offsets, scales, rows)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        indices, offsets, scales, rows = ctx.saved_tensors
        gradient = RowGradient(grad, ctx.features, indices, offsets, scales, ctx.pooling)
        trains, returns = _routes(ctx)
        if any(trains):
            outer = ctx.outer and ctx.outer()
            gathered = (outer if outer and outer.is_open else current_pass()).gathered[ctx.module]
            gathered.lookups.append((gradient, trains))
            if ctx.wrapped and ctx.wrapped.after_step:
                gathered.after_step.append(ctx.wrapped.after_step)
        for_tables: Sequence[Tensor | None] = [None] * (len(ctx.needs_input_grad) - _BEFORE_TABLES)
        if any(returns):
            for_tables = sparse_gradients(gradient, ctx.tables, returns)
        for_scales = None
        if rows is not None:
            for_scales = _for_scales(gradient, ctx.tables, rows).to(scales.dtype)
        for_updates = torch.empty_like(ctx.updates) if ctx.needs_input_grad[5] else None
        return None, None, None, None, for_scales, for_updates, *for_tables


def _routes(ctx: Any) -> tuple[Sequence[bool], Sequence[bool]]:
    """Which tables step on this lookup's gradient, and which give autograd a sparse one."""
    if ctx.wrapped is not None:
        is_asked = ctx.needs_input_grad[5] and _uses(ctx, 1) == ["accumulate"]
        return ctx.wrapped.trains if is_asked and ctx.updates.requires_grad else (), ()
    needs = ctx.needs_input_grad[_BEFORE_TABLES:]
    if (
        ctx.module.optimizer is None
        or any(map(gradient_hooks, ctx.tables))  # they must see the gradient
        or not _are_same(ctx.tables, ctx.module._tables())  # as after `functional_call`
    ):
        return (), needs
    trains = [need and table.requires_grad for need, table in zip(needs, ctx.tables, strict=True)]
    if is_full_backward():
        return trains, ()
    uses = _uses(ctx, len(trains))
    trains = [own and use == "accumulate" for own, use in zip(trains, uses, strict=True)]
    return trains, [use == "return" for use in uses]


def _uses(ctx: Any, count: int) -> list[str]:
    """What the pass does with the gradients of the last `count` inputs."""
    return [use_of_gradient(node) if node else "drop" for node, _ in ctx.next_functions[-count:]]


def _for_scales(gradient: RowGradient, tables: Sequence[Tensor], rows: Tensor) -> Tensor:
    grads = [part.per_index() for part in split_by_feature(gradient._replace(scales=None), tables)]
    pairs = zip(grads, rows.split([grad.numel() for grad in grads]), strict=True)
    return torch.cat([(grad * own.view(grad.shape)).sum(1) for grad, own in pairs])


def _are_same(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class DirectUses:
    """Takes the gradient of a table that is used outside a lookup, for the step of that pass."""

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)
        self._tables: list[Tensor] = []
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

    def watch(self, tables: list[Tensor]) -> None:
        """Hooks stay on a tensor, so this follows a table that is replaced."""
        if _are_same(tables, self._tables):
            return
        for handle in self._handles:
            handle.remove()
        self._tables, self._handles = tables, []
        for number, table in enumerate(tables):
            if table.is_leaf and not table.is_inference():
                # torch hooks no frozen tensor, and this one may be unfrozen later.
                is_trained, table.requires_grad = table.requires_grad, True
                hook = partial(_take_gradient, self._module, number)
                self._handles.append(table.register_post_accumulate_grad_hook(hook))
                table.requires_grad = is_trained


def _take_gradient(owner: "weakref.ref[Any]", number: int, table: Tensor) -> None:
    if table.grad is None or (module := owner()) is None:
        return
    if module._tables()[number] is table:
        current_pass().gathered[module].direct.append((number, table.grad))
        table.grad = None
