"""Tracks which parameters are tables with a fused optimizer, and collects tied gradients."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from .backward_pass import FusedTables, current_pass
from .patches import require_stepping_patches
from .row_gradients import are_the_same

_modules: weakref.WeakSet[FusedTables] = weakref.WeakSet()
_modules_lock = threading.Lock()


def fused_modules() -> list[FusedTables]:
    with _modules_lock:
        return list(_modules)


def owners_of(tensors: Iterable[Tensor | GradientEdge]) -> dict[FusedTables, set[int]]:
    """Each module that has some of these tensors as tables, with those tables' numbers."""
    keys, found = set(map(id, tensors)), {}
    for module in fused_modules():
        tables = module._tables()
        if not keys.isdisjoint(map(id, tables)):
            found[module] = {number for number, table in enumerate(tables) if id(table) in keys}
    return found


def fused_tables_among(tensors: Iterable[Tensor]) -> set[Tensor]:
    owners = owners_of(tensors).items()
    return {module._tables()[number] for module, numbers in owners for number in numbers}


@contextlib.contextmanager
def tables_frozen(model: nn.Module, also: Iterable[Tensor] = ()) -> Iterator[None]:
    """Freezes tables with a fused optimizer while DDP or DeepSpeed inspects the parameters."""
    hidden = (*fused_tables_among(model.parameters()), *also)
    trained = [table for table in hidden if table.requires_grad]
    for table in trained:
        table.requires_grad = False
    try:
        yield
    finally:
        for table in trained:
            table.requires_grad = True


class TableWatcher:
    """Hooks a module's tables, so that a gradient from a tied use joins the fused step.

    It also records why the module may not step. A copy or a pickle gets its own watcher.
    """

    def __init__(self, module: FusedTables) -> None:
        self._module = weakref.ref(module)
        self._tables: list[Tensor] = []
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self._refusals: list[str] = []
        self._has_stepped = False
        self.follow(module._tables())
        with _modules_lock:
            _modules.add(module)

    def refuse_steps(self, reason: str, owner: nn.Module) -> None:
        self._refusals.append(reason)
        weakref.finalize(owner, self._refusals.remove, reason)

    def check_step(self) -> None:
        if self._refusals:
            raise RuntimeError(self._refusals[0])
        if not self._has_stepped:  # a library may have been imported since the tables were made
            require_stepping_patches()
            self._has_stepped = True

    def follow(self, tables: list[Tensor]) -> bool:
        """Rehooks replaced tables. Returns False for `functional_call`'s temporary tensors."""
        if are_the_same(tables, self._tables):
            return True
        if not all(isinstance(table, nn.Parameter) for table in tables):
            return False
        for handle in self._handles:
            handle.remove()
        self._tables, self._handles = tables, []
        for number, table in enumerate(tables):
            if not table.is_inference():
                # torch refuses a hook on a frozen tensor, but this one may be unfrozen later.
                is_trained, table.requires_grad = table.requires_grad, True
                hook = functools.partial(_take_gradient, self._module, number)
                self._handles.append(table.register_post_accumulate_grad_hook(hook))
                table.requires_grad = is_trained
        return True


def _take_gradient(owner: "weakref.ref[FusedTables]", number: int, table: Tensor) -> None:
    module = owner()
    if module is not None and module._tables()[number] is table and table.grad is not None:
        current_pass().gathered[module].direct.append((number, table.grad))
        table.grad = None
