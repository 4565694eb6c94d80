"""A scope wraps a module's `forward`, and gives it plain shards in the place of its DTensors."""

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
from .swaps import Swap, restore, swap_in_locals, swap_in_shards, swap_subtree

_STATE = STATE.attribute  # read directly, since every layer does so in every forward pass


class Scope(TensorParallelPart, WrappingMethod, kind="scope"):
    """A module's `forward`. The outermost call swaps all the parameters below it at once."""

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
            swaps = swap_in_locals(module, state)
            if state.shard_paths:
                swaps += _swap_in_all_shards(module)
            try:
                return self._run(module, args, kwargs)
            finally:
                if swaps:
                    restore(swaps)
        if state.shard_paths == ("",):  # the fast path for a single layer
            swaps = swap_in_shards(module, state)
        else:
            swaps = _swap_in_all_shards(module) if state.shard_paths else []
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
            swaps = swap_subtree(module, self.group, None) + _swap_in_all_shards(module)
            result = self._run(module, args, kwargs)
            restore(swaps)
            return result
        with holding_lock(self.group), self._swapping_parameters():
            swaps = _swap_in_all_shards(module)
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
        """Wraps activation checkpointing, whose backward reruns `function` outside the scope."""
        group, positions = self.group, self.group.current.positions

        def run(*args: Any, **kwargs: Any) -> object:
            with contextlib.ExitStack() as stack:
                if group.lock.holder != get_ident():
                    stack.enter_context(holding_lock(group))
                    stack.callback(group.end_pass)
                    group.current.positions = positions
                    stack.enter_context(self._swapping_parameters())
                if positions is not None:
                    group.rng.use_local(tensors_in(args)[0].device)
                return function(*args, **kwargs)

        group.rng.use_shared()  # activation checkpointing saves the generator's current state
        return checkpoint(run, *args, **kwargs)

    @contextlib.contextmanager
    def _swapping_parameters(self) -> Iterator[None]:
        covered: list[CallState] = []
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.name != "generate"):
            swaps = swap_subtree(self.module, self.group, covered)
        try:
            yield
        finally:
            restore(swaps)
            for call in covered:
                call.thread, call.originals = None, {}


def _swap_in_all_shards(module: nn.Module) -> list[Swap]:
    """Swaps in the shards that this module's `forward` computes on."""
    swaps: list[Swap] = []
    for path in getattr(module, _STATE).shard_paths or ():
        holder = module.get_submodule(path) if path else module
        state = STATE.get(holder)
        if state is not None and state.shard_paths is not None:
            swaps += swap_in_shards(holder, state)
    return swaps
