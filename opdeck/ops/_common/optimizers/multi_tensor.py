"""An operator on long lists of tensors, whose arguments are checked once and not at each step."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.devices import has_strided_memory
from opdeck._utils.torch_internals import TensorGuards, tensor_guards, without_autocast
from opdeck.op_builder import Operator

_MOST_KEYS, _MOST_ALIKE = 1024, 8

# Facts that are shared by all calls whose tensors differ only in their values and addresses.
CallCache = dict[Any, Any]


class KernelWithCache(partial[None]):
    """A kernel function that gets the call's `CallCache` by keyword, to store its own facts in."""


class MultiTensorOperator(Operator):
    """Its `outputs` must not check float arguments: they are not in the key, since `lr` changes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._known: dict[Hashable, list[tuple[TensorGuards, CallCache]]] = {}

    def check_once(self, *args: Any) -> CallCache:
        """Check the arguments, unless a call of the same shapes, strides and dtypes has passed."""
        tensors = [*chain.from_iterable(arg for arg in args if isinstance(arg, (list, tuple)))]
        tensors += [arg for arg in args if isinstance(arg, Tensor)]
        is_plain = tensors and type(tensors[0]) in (Tensor, torch.nn.Parameter)
        if not is_plain or torch.compiler.is_compiling():
            return self._check_anew(tensors, args)
        if not (tensors[0].is_cpu or has_strided_memory(tensors[0].device)):  # guards read strides
            return self._check_anew(tensors, args)
        key = (tensors[0].shape, *map(_key_of, args))
        known = self._known.get(key, [])
        for guards, cache in known:
            if guards.check(*tensors):
                return cache
        cache = self._check_anew(tensors, args)
        if len(self._known) >= _MOST_KEYS:
            self._known.clear()
        self._known[key] = [(tensor_guards(tensors), cache), *known[: _MOST_ALIKE - 1]]
        return cache

    def _check_anew(self, tensors: list[Tensor], args: tuple[Any, ...]) -> CallCache:
        self.check(*args)
        return {torch.float64: any(tensor.dtype is torch.float64 for tensor in tensors)}

    def _on_python(self, function: Callable[..., Any], *args: Any) -> Any:
        cache = self.check_once(*args)
        if cache[torch.float64]:
            return self.on_reference(*args)
        with without_autocast():
            if isinstance(function, KernelWithCache):
                return function(*args, cache=cache)
            return function(*args)


def _key_of(arg: object) -> object:
    if isinstance(arg, (list, tuple)):
        return len(arg)
    return type(arg) if isinstance(arg, (Tensor, float)) else arg
