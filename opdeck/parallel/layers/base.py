"""Hooks that run around a module's `forward`, so that the module itself stays plain."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from opdeck._utils.torch_internals import Args, Kwargs
from opdeck.parallel.hooks import ParallelHook
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.spec import Range, ShardSpec
from opdeck.parallel.shards.state import update_state

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class AroundForward(ParallelHook):
    """A subclass has `before(module, x)`, `after(module, y)` or both. Each returns a new value."""

    before: Callable[..., Any]
    after: Callable[..., Any]

    def __init__(self, group: TensorParallelGroup) -> None:
        self.group = group

    def _arguments(self) -> tuple[object, ...]:
        return (self.group,)

    def attach(self, module: nn.Module) -> None:
        """Registers the hooks innermost, so that the user's hooks see unsharded values."""
        if hasattr(self, "before"):
            key = _unused_key(module._forward_pre_hooks)
            module._forward_pre_hooks[key] = self
            module._forward_pre_hooks_with_kwargs[key] = True
        if hasattr(self, "after"):
            key = _unused_key(module._forward_hooks)
            module._forward_hooks[key] = AfterForward(self)
            module._forward_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        if args:
            return (self.before(module, args[0]), *args[1:]), kwargs
        return changed_input(module, (args, kwargs), lambda x: self.before(module, x))


class AfterForward(ParallelHook, kind="after forward"):
    def __init__(self, hook: AroundForward) -> None:
        self.hook, self.is_replayable = hook, hook.is_replayable

    def _arguments(self) -> tuple[object, ...]:
        return (self.hook,)

    def __call__(self, module: nn.Module, args: object, output: object) -> object:
        return self.hook.after(module, output)


class ParallelLayer(AroundForward):
    """The hooks of a module whose weight is sharded."""

    is_standalone = False

    def attach(self, module: nn.Module) -> None:
        update_state(module, self.group, layer=self)
        super().attach(module)

    def follow(self, module: nn.Module, spec: ShardSpec) -> None:
        raise NotImplementedError


class StandaloneLayer(ParallelLayer):
    """A layer whose inputs and outputs are unsharded, so that its weight may be divided anywhere.

    `ranges` has one range for each rank. Between `before` and `after`, `is_in_layer` stops a
    replaced `forward` from gathering the whole weight.
    """

    is_standalone = True

    def __init__(self, group: TensorParallelGroup, ranges: list[Range]) -> None:
        super().__init__(group)
        self._set_ranges(ranges)

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.ranges

    def follow(self, module: nn.Module, spec: ShardSpec) -> None:
        self._set_ranges([ranges[0] for ranges in spec.held])

    def _set_ranges(self, ranges: list[Range]) -> None:
        self.ranges, self.size = ranges, ranges[-1][1]
        self.start, self.stop = ranges[self.group.rank]


def parameter_names(method: Callable[..., object]) -> tuple[str, ...]:
    """The names of a method's positional parameters, without `self`."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()


def input_name(module: nn.Module, kwargs: Kwargs) -> str:
    """The name of the module's input, in a call that has only keyword arguments."""
    names = parameter_names(type(module).forward)
    return names[0] if names and names[0] in kwargs else next(iter(kwargs))


def changed_input(
    module: nn.Module, call: tuple[Args, Kwargs], change: Callable[[Tensor], Tensor]
) -> Arguments:
    """The call's arguments, with `change` applied to the module's input."""
    args, kwargs = call
    if args:
        return (change(args[0]), *args[1:]), dict(kwargs)
    name = input_name(module, kwargs)
    return (), {**kwargs, name: change(kwargs[name])}


def _unused_key(hooks: Mapping[int, object]) -> int:
    """A negative key. torch counts from zero in each process, so its keys could collide."""
    return min([0, *hooks]) - 1
