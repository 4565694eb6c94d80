"""An operator on long lists of tensors, which are checked once and not at each step."""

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

Notes = dict[Any, Any]  # what is known of calls whose tensors differ only in values and addresses


class TakesNotes(partial[None]):
    """A kernel's function that gets the notes by keyword, to keep its own findings in."""


class OnLists(Operator):
    """Its `outputs` may look at no float, since a rate changes at each step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._known: dict[Hashable, list[tuple[TensorGuards, Notes]]] = {}

    def check_once(self, *args: Any) -> Notes:
        """Raises what a call would."""
        tensors = [*chain.from_iterable(arg for arg in args if isinstance(arg, (list, tuple)))]
        tensors += [arg for arg in args if isinstance(arg, Tensor)]
        is_plain = tensors and type(tensors[0]) in (Tensor, torch.nn.Parameter)
        if not is_plain or torch.compiler.is_compiling():
            return self._new_notes(tensors, args)
        if not (tensors[0].is_cpu or has_strided_memory(tensors[0].device)):  # guards read strides
            return self._new_notes(tensors, args)
        key = (tensors[0].shape, *map(_key_of, args))
        known = self._known.get(key, [])
        for description, notes in known:
            if description.check(*tensors):
                return notes
        notes = self._new_notes(tensors, args)
        if len(self._known) >= _MOST_KEYS:
            self._known.clear()
        self._known[key] = [(tensor_guards(tensors), notes), *known[: _MOST_ALIKE - 1]]
        return notes

    def _new_notes(self, tensors: list[Tensor], args: tuple[Any, ...]) -> Notes:
        self.check(*args)
        return {torch.float64: any(tensor.dtype is torch.float64 for tensor in tensors)}

    def _on_python(self, function: Callable[..., Any], *args: Any) -> Any:
        notes = self.check_once(*args)
        if notes[torch.float64]:
            return self.on_reference(*args)
        with without_autocast():
            if isinstance(function, TakesNotes):
                return function(*args, notes=notes)
            return function(*args)


def _key_of(arg: object) -> object:
    if isinstance(arg, (list, tuple)):
        return len(arg)
    return type(arg) if isinstance(arg, (Tensor, float)) else arg
