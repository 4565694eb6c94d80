"""Lets the tables act as autograd's leaves, though a lookup has no edge to them.

An edge costs about 3 µs a step, which for many tables is as much as a small step itself. So a
lookup has one edge, to `updates`, and the other ways to reach a table are served here.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from opdeck._torch_internals import wrap_passes_with_inputs

from ._backward_pass import current_pass


@dataclass
class Asked:
    """The tables that are among the inputs of `autograd.grad` or `backward(inputs=)`."""

    numbers: set[int]
    is_accumulated: bool
    creates_graph: bool
    gradients: list[Sequence[Tensor | None]] = field(default_factory=list)
    """For `autograd.grad`: each lookup's, by table."""


class TableWatcher:
    """Knows which tables the running pass names, and takes the gradient of a tied use."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.tables: list[Tensor] = []
        self.asked: Asked | None = None
        self.is_under_ddp = False
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        _watchers().add(self)

    def watches(self, tables: Sequence[Tensor]) -> bool:
        return len(tables) == len(self.tables) and all(map(operator.is_, tables, self.tables))

    def follow(self, tables: list[Tensor]) -> bool:
        """Moves on to tables that were replaced. It declines those that `functional_call` lends."""
        if self.watches(tables):
            return True
        if not all(isinstance(table, nn.Parameter) for table in tables):
            return False
        for handle in self._handles:
            handle.remove()
        self.tables, self._handles = tables, []
        for number, table in enumerate(tables):
            if not table.is_inference():
                # torch hooks no frozen tensor, and this one may be unfrozen later.
                is_trained, table.requires_grad = table.requires_grad, True
                hook = functools.partial(_take_gradient, self.module, number)
                self._handles.append(table.register_post_accumulate_grad_hook(hook))
                table.requires_grad = is_trained
        return True


def _take_gradient(owner: "weakref.ref[Any]", number: int, table: Tensor) -> None:
    module = owner()
    if module is not None and module._tables()[number] is table and table.grad is not None:
        current_pass().gathered[module].direct.append((number, table.grad))
        table.grad = None


@functools.cache
def _watchers() -> weakref.WeakSet[TableWatcher]:
    """autograd has no hook that sees a pass's inputs, so the first watcher wraps its entry."""
    wrap_passes_with_inputs(_run_with_inputs)
    return weakref.WeakSet()


def _run_with_inputs(
    run: Callable[..., Any],
    inputs: Sequence[object],
    *,
    allows_unused: bool,
    is_accumulated: bool,
    creates_graph: bool,
) -> Any:
    """A pass that names a table runs as far as `updates`, and so through the lookups."""
    keys = [id(_leaf_of(each)) for each in inputs]
    names, asked, anchors = set(keys), {}, []
    for watcher in list(_watchers()):
        numbers = {number for number, table in enumerate(watcher.tables) if id(table) in names}
        if numbers and (module := watcher.module()) is not None and module.updates.requires_grad:
            asked[watcher] = watcher.asked = Asked(numbers, is_accumulated, creates_graph)
            anchors.append(module.updates)
    if not asked:
        return run(inputs, allows_unused)
    try:
        results = run((*inputs, *anchors), True)
    finally:
        for watcher in asked:
            watcher.asked = None
    if is_accumulated:
        return results
    totals = dict(zip(keys, results, strict=False))
    for watcher, own in asked.items():
        for gradients in own.gradients:
            for key, more in zip(map(id, watcher.tables), gradients, strict=True):
                if more is not None:
                    totals[key] = more if totals[key] is None else totals[key] + more
    if not allows_unused and any(total is None for total in totals.values()):
        raise RuntimeError(
            "one of the differentiated tensors was not used in the graph: set allow_unused=True "
            "if that is intended"
        )
    return tuple(totals[key] for key in keys)


def _leaf_of(given: object) -> object:
    """An input may be a parameter's `GradientEdge`."""
    return getattr(given.node, "variable", given) if isinstance(given, GradientEdge) else given
