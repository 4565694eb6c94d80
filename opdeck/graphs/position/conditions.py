"""The values that a step's Python took from its position, which a graph of that step builds in."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.schemas import is_view, written_tensors
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, OpOverload, tree_map_only
from opdeck.graphs.step import Step, run_steps

# A value that takes more operators than this comes from the layers, and is too costly to compute
# before each replay.
_MOST_STEPS = 24


class Condition(NamedTuple):
    """A graph is valid for the next step if `find()` returns `value`. It has no side effect."""

    find: Callable[[], object]
    value: object

    def holds(self) -> bool:
        return self.find() == self.value


class _Call(NamedTuple):
    operator: OpOverload
    args: Args
    kwargs: Kwargs
    result: object


class History:
    """The operators that a step has run so far."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def add(self, operator: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        self._calls.append(_Call(operator, args, kwargs, result))

    def inputs(self) -> list[Tensor]:
        """The tensors that the operators were given, and that none of them made."""
        made = {id(tensor) for call in self._calls for tensor in tensors_in(call.result)}
        written = (written_tensors(*call[:3]) for call in self._calls)
        made -= {id(tensor) for tensors in written for tensor in tensors}
        given = {id(t): t for call in self._calls for t in tensors_in(call[1:3])}
        return [tensor for key, tensor in given.items() if key not in made]

    def condition(
        self, operator: OpOverload, args: Args, kwargs: Kwargs, result: object
    ) -> Condition | None:
        """The condition that this read of a tensor's value gives the same result again.

        It reruns the operators that led to the value. Returns None if they cannot run ahead of the
        step.
        """
        needed = _storages((args, kwargs))
        changed: set[int] = set()  # in place, and not seen to be made by the step
        steps: list[Step] = []
        for call in reversed(self._calls):
            written = written_tensors(*call[:3])
            outputs = [None if any(o is t for t in written) else o for o in tensors_in(call.result)]
            if is_view(call.operator) or needed.isdisjoint(_storages((written, outputs))):
                continue
            if len(steps) == _MOST_STEPS or not _is_repeatable(call.operator):
                return None
            steps.append(Step(call.operator, call.args, call.kwargs, outputs))
            needed |= _storages(call[1:3])
            changed = (changed | _storages(written)) - _storages(outputs)
        if changed:
            return None
        return Condition(partial(_read, steps[::-1], operator, args, kwargs), _seen(result))


def _storages(value: object) -> set[int]:
    return {id(tensor.untyped_storage()) for tensor in tensors_in(value) if type(tensor) is Tensor}


def _is_repeatable(operator: OpOverload) -> bool:
    is_sized_by_values = torch.Tag.dynamic_output_shape in operator.tags
    is_index = operator is torch.ops.aten.index.Tensor  # a mask's count has its own condition
    return operator.namespace == "aten" and (is_index or not is_sized_by_values)


def _read(steps: list[Step], operator: OpOverload, args: Args, kwargs: Kwargs) -> object:
    run_steps(steps)
    return _seen(operator(*args, **kwargs))


def _seen(result: object) -> object:
    """What Python learns from a result: a number's value, but only a tensor's shape."""
    return tree_map_only(Tensor, lambda tensor: tuple(tensor.shape), result)
