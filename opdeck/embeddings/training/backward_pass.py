"""Collects the tables' gradients during a backward pass, and steps the tables when it has ended.

Stepping earlier would be wrong: autograd may still read the rows again, for activation
checkpointing or a tied weight, and the pass may still fail.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from opdeck._utils.torch_internals import (
    after_backward,
    backward_task,
    is_in_compiled_pass,
    running_node,
)

from .row_gradients import PendingGradients


class FusedTables(Protocol):
    """What the autograd code needs of `TrainableEmbeddingBags`."""

    pooling: str
    feature_table_map: tuple[int, ...]
    updates: nn.Parameter

    def _tables(self) -> list[Tensor]: ...

    def _prepare_step(self, gathered: PendingGradients) -> Callable[[], None]:
        """Raises if the step cannot be taken. No row changes until the result is called."""


@dataclass
class TableInputs:
    """One module's tables that are among the inputs of `autograd.grad` or `backward(inputs=)`."""

    numbers: set[int]
    is_accumulated: bool
    creates_graph: bool
    gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """For `autograd.grad`: a table, and its gradient from one lookup."""


class BackwardPass:
    """The pending steps of one backward pass.

    Only autograd's queue of callbacks holds a strong reference, so a pass that fails drops it.
    """

    def __init__(self) -> None:
        if is_in_compiled_pass():
            raise RuntimeError(
                "under compiled autograd, embedding tables cannot step from inside a reentrant "
                "checkpoint: pass use_reentrant=False"
            )
        self.gathered: defaultdict[FusedTables, PendingGradients] = defaultdict(PendingGradients)
        self.inputs: dict[FusedTables, TableInputs] = {}
        self.refusal: str | None = None  # why no table may step
        self.is_open = True
        after_backward(self._end)

    def _end(self) -> None:
        self.is_open = False
        if (node := running_node()) is None:
            after_backward(self._step)  # behind the callbacks of others, such as DDP
            return

        # A reentrant checkpoint ran this pass inside `node`. The outer pass calls the node's hooks.
        def merge_into_outer(*_: object) -> None:
            handle.remove()
            outer = current_pass()
            outer.refusal = outer.refusal or self.refusal
            for tables, gathered in self.gathered.items():
                outer.gathered[tables].extend(gathered)

        handle = node.register_hook(merge_into_outer)

    def _step(self) -> None:
        if self.refusal and self.gathered:
            raise RuntimeError(self.refusal)
        if torch.is_grad_enabled():  # the pass creates a graph
            with torch.no_grad():
                return self._step()
        steps = [tables._prepare_step(gathered) for tables, gathered in self.gathered.items()]
        for step in steps:
            step()


# By autograd's task. A WeakValueDictionary would add 3 µs to every step.
_passes: "dict[int, weakref.ref[BackwardPass]]" = {}


def root_nodes(outputs: Sequence[Tensor | GradientEdge]) -> list[Node]:
    """The nodes at which a pass starts. autograd itself refuses an output that has no graph."""
    return [
        (output if isinstance(output, GradientEdge) else get_gradient_edge(output)).node
        for output in outputs
        if isinstance(output, GradientEdge) or output.requires_grad
    ]


def is_in_backward() -> bool:
    return backward_task() != -1


def current_pass() -> BackwardPass:
    """The running backward pass. Only one of its nodes or hooks may call this."""
    if (known := _passes.get(task := backward_task())) is None:
        new = weakref.ref(BackwardPass(), functools.partial(_passes.pop, task))
        known = _passes.setdefault(task, new)  # another device's thread may be first
    found = known()
    assert found is not None  # autograd holds it until the pass is over
    return found
