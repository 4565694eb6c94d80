"""The scope of a model's `forward` or `generate`, which also checks that the ranks agree."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from opdeck._utils.patching import Feature, MovedTargetError, require_feature
from opdeck._utils.torch_internals import Args, Kwargs, dispatch_modes, is_transformed
from opdeck.parallel.agreement.calls import Call, holding_lock, leaves_of
from opdeck.parallel.agreement.compiled import comparer_of
from opdeck.parallel.agreement.gradients import watch_gradients
from opdeck.parallel.extension import EXTENSIONS
from opdeck.parallel.layers.base import parameter_names
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.state import STATE, ModelInfo

from .scope import Scope

_END = {"the point in the call": "its end"}


class ModelScope(Scope, kind="model scope"):
    def __init__(
        self,
        module: nn.Module,
        name: str,
        inner: Callable[..., Any] | None,
        group: TensorParallelGroup,
    ) -> None:
        super().__init__(module, name, inner, group)
        self._comparer = comparer_of(group)

    @functools.cached_property
    def _preparations(self) -> list[Callable[[], None]]:
        """The extensions' functions. Caching is safe, since changing the model makes new scopes."""
        found = (extension.before_each_call(self.module) for extension in EXTENSIONS)
        return [prepare for prepare in found if prepare is not None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, group, lock = self.module, self.group, self.group.lock
        info: ModelInfo = getattr(module, STATE.attribute).model
        if _is_asked(module, kwargs, "output_attentions"):
            raise RuntimeError("output_attentions is not available: each rank has only some heads")
        shards_positions = info.sequence_parallel and module.training
        if shards_positions and _is_asked(module, kwargs, "output_hidden_states"):
            raise RuntimeError(
                "output_hidden_states is not available in training with sequence_parallel: each "
                "rank has only some positions"
            )
        if is_compiling():
            return self._run_compiled(info, args, kwargs)
        outer = lock.method if lock.holder == get_ident() else ""
        if outer == "forward" or (outer and dispatch_modes()):  # nested, or in a graph capture
            # A loss may start at an inner model's output, so that is watched too.
            return self._watched(self._run_pass(info, args, kwargs))
        call = None if is_transformed() else Call(self._described(info, args, kwargs))
        with holding_lock(group, call):
            group.end_pass()
            if not outer:
                self._prepare()
            lock.method = self.name
            try:
                if call is None:
                    return self._run_pass(info, args, kwargs)
                return self._checked(self._run_pass(info, *call.as_on_first_rank(args, kwargs)))
            finally:
                lock.method = outer
                group.end_pass()

    def agreeing_on(self, values: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
        """Holds the lock and checks that the ranks have the same `values`, as a call does.

        It is for code that calls the model many times, such as a batcher.
        """
        label = getattr(self.module, STATE.attribute).model.label
        return holding_lock(self.group, Call({"the model": label, **values}))

    @contextlib.contextmanager
    def as_in_its_method(self) -> Iterator[None]:
        """Swaps the parameters as a call does, so that graph guards see the same model."""
        group, lock = self.group, self.group.lock
        if lock.holder == get_ident() and lock.method:
            yield
            return
        with holding_lock(group):
            self._prepare()
            lock.method = self.name
            try:
                with self._swapping_parameters():
                    yield
            finally:
                lock.method = ""
                group.end_pass()

    def _prepare(self) -> None:
        _refuse_unchecked_fsdp(self.module)
        for prepare in self._preparations:
            prepare()

    def _run_pass(self, info: ModelInfo, args: Args, kwargs: Kwargs) -> Any:
        if self.name != "forward":
            return self._run_outermost(args, kwargs)
        if info.loss_parallel:
            computes_loss = self.module.training and self._conventions.computes_loss(kwargs)
            self.group.current.keeps_logits_sharded = computes_loss
        return super().__call__(*args, **kwargs)

    def _run_compiled(self, info: ModelInfo, args: Args, kwargs: Kwargs) -> Any:
        if self.group.lock.method == "forward":  # the ranks have agreed on the enclosing call
            return self._run_outermost(args, kwargs)
        self._comparer.agree_in_graph(self._described(info, args, kwargs))
        output = self._run_outermost(args, kwargs)
        if self.module.training:
            self._comparer.agree_in_graph(_END)
        return self._watched(output)

    def _described(self, info: ModelInfo, args: Args, kwargs: Kwargs) -> dict[str, object]:
        """Everything that the ranks compare of a call, under the names that errors show."""
        module = self.module
        names = parameter_names(getattr(type(module), self.name)) if args else ()
        arguments = {names[n] if n < len(names) else f"argument {n}": x for n, x in enumerate(args)}
        arguments.update(kwargs)
        for name in self._conventions.harmless_arguments(module, self.name):
            arguments.pop(name, None)
        about = {"the method": self.name, "the model": info.label, "training mode": module.training}
        return {**about, **leaves_of(arguments, self._conventions)}

    def _checked(self, output: object) -> object:
        """Checks what can still diverge after the arguments: tokens, random draws and gradients."""
        if self.name == "generate":  # one rank may have a logits processor of its own
            if isinstance(tokens := self._conventions.generated_tokens(output), Tensor):
                Call({"the generated tokens": tokens}).agree(self.group, may_wait=False)
            return output
        if self.group.has_compiled_parts and self.module.training:
            Call(_END).agree(self.group, may_wait=False, is_compiled=True)
        return self._watched(output)

    def _watched(self, output: object) -> object:
        if not torch.is_grad_enabled():
            return output
        return watch_gradients(output, self._comparer, self._conventions)


def _is_asked(model: nn.Module, kwargs: Kwargs, name: str) -> bool:
    return bool(kwargs.get(name, getattr(getattr(model, "config", None), name, False)))


def _refuse_unchecked_fsdp(model: nn.Module) -> None:
    """Raises for a model under `fully_shard` if opdeck's check of it could not be patched in."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    try:
        require_feature(Feature.FSDP)
    except MovedTargetError:
        if any(isinstance(module, fsdp.FSDPModule) for module in model.modules()):
            raise
