"""Plans a graph's memory: results that nobody else holds share a few buffers."""

import bisect
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

from opdeck._utils.schemas import written_tensors
from opdeck._utils.tensors import tensors_in
from opdeck.graphs.step import Step

_Leaf = TypeVar("_Leaf")


@dataclass(eq=False)
class _Buffer:
    """The memory of one result, from the step that makes it to the last that uses it."""

    captured: "weakref.ref[UntypedStorage]"
    size: int
    last_use: int
    is_written: bool = False
    storage: UntypedStorage | None = field(default=None, repr=False)


class _View(NamedTuple):
    buffer: _Buffer
    dtype: torch.dtype
    place: tuple[int, Sequence[int], Sequence[int]] | tuple[()]  # an offset, sizes and strides

    def tensor(self) -> Tensor:
        storage = self.buffer.storage
        assert storage is not None
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.place)


class _Described(NamedTuple):
    step: Step  # with views in the place of the graph's own results
    made: list[_Buffer]
    used: set[_Buffer]
    is_pure: bool  # it depends on nothing but the buffers that it uses


def is_plain(tensor: Tensor) -> bool:
    """Whether its storage, shape and strides say all about it."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def _replace(value: object, kind: type[_Leaf], function: Callable[[_Leaf], object]) -> Any:
    """torch's tree_map, for arguments only and several times as fast."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: _replace(item, kind, function) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_replace(item, kind, function) for item in value]
    return value


def assign_buffers(steps: list[Step]) -> tuple[list[Step], list[Tensor]]:
    """The steps on their final memory, less the constant ones, and the tensors that others hold."""
    described, outside = _describe(steps)
    steps.clear()
    for _, made, _, _ in described:
        for buffer in made:
            buffer.storage = buffer.captured()
            if buffer.storage is not None:
                outside.append(_View(buffer, torch.uint8, ()).tensor())

    planned: list[Step] = []
    free: list[UntypedStorage] = []  # by size
    lent: set[_Buffer] = set()
    constants: set[_Buffer] = set()
    for number, (step, made, used, is_pure) in enumerate(described):
        unheld = [buffer for buffer in made if buffer.storage is None]
        is_constant = is_pure and made == unheld and used <= constants
        is_constant = is_constant and not any(buffer.is_written for buffer in made)
        for buffer in unheld:
            at = bisect.bisect_left(free, buffer.size, key=len)
            fits = not is_constant and at < len(free) and len(free[at]) <= 4 * buffer.size + 4096
            buffer.storage = (
                free.pop(at) if fits else torch.UntypedStorage(buffer.size, device="cpu")
            )
        step = Step(step.operator, *_replace(step[1:], _View, _View.tensor))
        if is_constant:
            step.run()
            constants.update(made)
            continue
        planned.append(step)
        lent.update(unheld)
        for buffer in lent.intersection([*used, *made]):
            if buffer.last_use == number and buffer.storage is not None:
                bisect.insort(free, buffer.storage, key=len)
    return planned, outside


def _describe(steps: list[Step]) -> tuple[list[_Described], list[Tensor]]:
    """Each step, and one tensor of each storage that the graph did not make."""
    buffers: dict[int, _Buffer] = {}
    outside: dict[int, Tensor] = {}

    def buffer_of(tensor: Tensor) -> _Buffer | None:
        if not is_plain(tensor):
            return None
        if (key := id(tensor.untyped_storage())) not in buffers:
            outside.setdefault(key, tensor)
        return buffers.get(key)

    def view_of(tensor: Tensor) -> _View | Tensor:
        place = (int(tensor.storage_offset()), tensor.shape, tensor.stride())
        return _View(buffer, tensor.dtype, place) if (buffer := buffer_of(tensor)) else tensor

    described = []
    for number, step in enumerate(steps):
        used = {buffer_of(tensor) for tensor in tensors_in(step[1:3])}
        made = []
        for output in filter(is_plain, tensors_in(step.outputs)):
            storage = output.untyped_storage()
            if id(storage) not in buffers and id(storage) not in outside:
                made.append(_Buffer(weakref.ref(storage), storage.nbytes(), number))
                buffers[id(storage)] = made[-1]
        for buffer in filter(None, used):
            buffer.last_use = number
        for buffer in filter(None, map(buffer_of, written_tensors(*step[:3]))):
            buffer.is_written = True
        is_pure = (
            step.operator.namespace == "aten"
            and torch.Tag.nondeterministic_seeded not in step.operator.tags
            and not step.operator._schema.is_mutable
            and len(made) == len(step.outputs)
            and None not in used
        )
        views = _replace(step[1:], Tensor, view_of)
        described.append(
            _Described(Step(step.operator, *views), made, set(filter(None, used)), is_pure)
        )
    return described, list(outside.values())
