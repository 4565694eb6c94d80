"""While a tensor-parallel module runs, its own parameters are this rank's plain shards.

Between calls they are DTensors, which tell other tools how they are sharded. Computing on those
would cost a dispatch for each operator, and rule out the fused layers and the graphs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from opdeck._utils.objects.methods import WrappingMethod, has_own_method
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs
from opdeck.parallel.agreement.calls import holding_lock
from opdeck.parallel.extension import call_conventions
from opdeck.parallel.pickling import TensorParallelPart
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.state import STATE, CallState, ModuleState

from . import onednn
from .swaps import Swap, restore, show_shards, swap_below, swap_own

_STATE = STATE.attribute  # every layer reads it in every pass, so it spares the call of `get`


class Scope(TensorParallelPart, WrappingMethod, kind="scope"):
    """A module's `forward`. The outermost call swaps all the parameters below it."""

    def __init__(
        self,
        module: nn.Module,
        name: str,
        inner: Callable[..., Any] | None,
        group: TensorParallelGroup,
    ) -> None:
        WrappingMethod.__init__(self, module)
        self.name, self.inner, self.group = name, inner, group
        self._conventions = call_conventions()

    def _arguments(self) -> tuple[object, ...]:
        return self.module, self.name, self.inner, self.group

    @functools.cached_property
    def uses_onednn(self) -> bool:
        return self.inner is None and onednn.is_faster_for(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        state: ModuleState = getattr(module, _STATE)
        if is_dynamo_compiling() or state.call.thread != get_ident():
            return self._run_outermost(args, kwargs)
        if torch.is_grad_enabled():
            swaps = swap_own(module, state)
            if state.sees:
                swaps += _show_all_seen(module)
            try:
                return self._run(module, args, kwargs)
            finally:
                if swaps:
                    restore(swaps)
        if state.sees == ("",):  # a layer, which every pass has hundreds of
            swaps = show_shards(module, state)
        else:
            swaps = _show_all_seen(module) if state.sees else []
        try:
            if self.inner is not None:
                return self.inner(*args, **kwargs)
            if self.uses_onednn:
                return onednn.linear_forward(module, *args, **kwargs)
            return type(module).forward(module, *args, **kwargs)
        finally:
            if swaps:
                restore(swaps)

    def _run_outermost(self, args: Args, kwargs: Kwargs) -> Any:
        module = self.module
        if is_compiling():
            self.group.has_compiled_parts = True
            swaps = swap_below(module, self.group, None) + _show_all_seen(module)
            result = self._run(module, args, kwargs)
            restore(swaps)
            return result
        with holding_lock(self.group), self._on_shards():
            swaps = _show_all_seen(module)
            try:
                if self.uses_onednn and not torch.is_grad_enabled():
                    return onednn.linear_forward(module, *args, **kwargs)
                return self._run(module, args, kwargs)
            finally:
                restore(swaps)

    def _run(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        method = self.inner
        if method is None:
            method, args = getattr(type(module), self.name), (module, *args)
        attribute = self._conventions.checkpoint_attribute
        may_checkpoint = module.training and not is_compiling()
        if not (may_checkpoint and attribute and has_own_method(module, attribute)):
            return method(*args, **kwargs)
        checkpoint = getattr(module, attribute)
        setattr(module, attribute, functools.partial(self._checkpoint, checkpoint))
        try:
            return method(*args, **kwargs)
        finally:
            setattr(module, attribute, checkpoint)

    def _checkpoint(
        self,
        checkpoint: Callable[..., object],
        function: Callable[..., object],
        *args: Any,
        **kwargs: Any,
    ) -> object:
        """Backward runs `function` again, outside this call and the module's hooks."""
        group, positions = self.group, self.group.current.positions

        def run(*args: Any, **kwargs: Any) -> object:
            with contextlib.ExitStack() as stack:
                if group.lock.holder != get_ident():
                    stack.enter_context(holding_lock(group))
                    stack.callback(group.end_pass)
                    group.current.positions = positions
                    stack.enter_context(self._on_shards())
                if positions is not None:
                    group.rng.use_own(tensors_in(args)[0].device)
                return function(*args, **kwargs)

        group.rng.use_common()  # which is the state that a checkpoint restores
        return checkpoint(run, *args, **kwargs)

    @contextlib.contextmanager
    def _on_shards(self) -> Iterator[None]:
        covered: list[CallState] = []
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.name != "generate"):
            swaps = swap_below(self.module, self.group, covered)
        try:
            yield
        finally:
            restore(swaps)
            for call in covered:
                call.thread, call.originals = None, {}


def _show_all_seen(module: nn.Module) -> list[Swap]:
    """Puts the shards that this module's code computes on into their tables."""
    swaps: list[Swap] = []
    for path in getattr(module, _STATE).sees or ():
        holder = module.get_submodule(path) if path else module
        state = STATE.get(holder)
        if state is not None and state.sees is not None:
            swaps += show_shards(holder, state)
    return swaps
