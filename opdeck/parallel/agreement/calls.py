"""Makes sure that the ranks of a model are in the same call, for three numbers from each."""

import contextlib
import sys
import zlib
from collections.abc import Iterator, Mapping
from threading import get_ident
from typing import Any, cast

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values, tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, tree_map_only
from opdeck.parallel.extension import CallConventions
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.ranks.rng import checksum, generators_for, is_unused

# Floats that each rank computed for itself may differ by rounding. The first rank's are used.
_TOLERANCE = 1e-4
_MASKED = 9000  # additive masks use -10,000 or less, which says nothing of the other values' size
_DEEPEST = 3


class Call:
    """`values` has what the ranks compare, by the names that an error would give."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values
        self._notes = {name: _note(value) for name, value in self._values.items()}
        self.digest = zlib.crc32(repr(sorted(self._notes.items())).encode())
        self._firsts: dict[int, Tensor] = {}  # by the id of this rank's tensor

    def agree(
        self, group: TensorParallelGroup, *, may_wait: bool, is_compiled: bool = False
    ) -> None:
        """Also gives every rank the first one's random state. The caller holds the lock."""
        group.rng.use_common()
        generators = generators_for(tensors_in(self._values))
        is_final = not may_wait
        while True:
            state = sum(checksum(generator.get_state()) for generator in generators)
            found = group.exchange([self.digest, is_final, state])
            digests, finals, states = zip(*found, strict=True)
            if len(set(digests)) == 1 or not (difference := self._difference(group)):
                break
            if any(finals):
                raise ValueError(
                    f"the ranks of this tensor-parallel model disagree on {difference}. Every rank "
                    "must make the same call; give different data only to different replicas of "
                    "the model"
                )
            if self.digest != digests[0]:
                is_final = not group.lock.let_pass(digests[0], self.digest)
        if len(set(states)) > 1:
            _take_the_first_state(generators, group, is_compiled=is_compiled)

    def as_on_first_rank(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The call's arguments, with the first rank's values for floats that differ by rounding."""
        if not self._firsts:
            return args, kwargs

        def first(x: Tensor) -> Tensor:
            return _Replaced.apply(x, self._firsts[id(x)]) if id(x) in self._firsts else x

        def replaced(value: object) -> object:
            differs = any(id(x) in self._firsts for x in tensors_in(value))
            return tree_map_only(Tensor, first, value) if differs else value

        return tuple(map(replaced, args)), {name: replaced(x) for name, x in kwargs.items()}

    def _difference(self, group: TensorParallelGroup) -> str | None:
        first, *others = everyones = group.exchange_objects(self._notes)
        for name in dict.fromkeys(name for notes in everyones for name in notes):
            own = first.get(name, ("nothing", 0))
            differing = [
                (rank, note)
                for rank, notes in enumerate(others, 1)
                if (note := notes.get(name, ("nothing", 0))) != own
            ]
            for rank, note in differing:
                if note[0] != own[0]:
                    return f"{name}: rank 0 has {own[0]}, and rank {rank} has {note[0]}"
            if differing:
                value = cast(Tensor, self._values[name])  # only those have a checksum
                values = group.broadcast(value) if value.is_floating_point() else None
                if values is None or not _is_close(value, values, group):
                    return f"{name}: rank {differing[0][0]} has other values than rank 0"
                self._firsts[id(value)] = values
        return None


@contextlib.contextmanager
def holding_lock(group: TensorParallelGroup, call: Call | None = None) -> Iterator[None]:
    """Waits for other threads' calls to end; with `call`, until every rank is in that one."""
    is_outermost = group.lock.holder != get_ident()
    if is_outermost:
        group.lock.acquire(call.digest if call else None)
    try:
        if call:
            call.agree(group, may_wait=is_outermost)
        yield
    finally:
        if is_outermost:
            group.lock.release()


def leaves_of(arguments: Kwargs, conventions: CallConventions) -> dict[str, object]:
    return dict(_leaves("", arguments, _DEEPEST, conventions))


def _leaves(
    name: str, value: Any, depth: int, conventions: CallConventions
) -> Iterator[tuple[str, object]]:
    """Other objects, such as a streamer, may well be given to one rank alone."""
    if isinstance(value, Tensor | bool | int | float | str):
        yield name, value
    elif value is None:
        return
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}" if name else key, item, depth - 1, conventions)
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item, depth - 1, conventions)
    elif (parts := conventions.compared_parts(name, value)) is not None:
        for path, part in parts.items():
            yield from _leaves(path, part, 0, conventions)
    elif "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray):
        if torch.compiler.is_compiling() or value.dtype.kind in "biuf":  # it traces only numbers
            yield name, torch.from_numpy(value.copy())  # torch takes no negative stride
    elif depth and hasattr(value, "__dataclass_fields__"):
        for field in value.__dataclass_fields__:
            item = getattr(value, field, None)
            for path, leaf in _leaves(f"{name}.{field}", item, depth - 1, conventions):
                # Its floats may be a cache of this rank's heads. Ids and masks never are.
                if isinstance(leaf, Tensor) and not leaf.is_floating_point():
                    yield path, leaf


def _note(value: object) -> tuple[str, int]:
    if not isinstance(value, Tensor):
        return repr(value), 0
    if value.is_nested or value.layout != torch.strided:
        return f"{value.dtype} {value.layout}", 0
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and has_values(value)
    return f"{value.dtype} {list(value.shape)}", checksum(value) if is_plain else 0


def _is_close(x: Tensor, first: Tensor, group: TensorParallelGroup) -> bool:
    """Value by value. One near zero may carry the rounding of a typical one."""
    tolerance = max(_TOLERANCE, 4 * torch.finfo(x.dtype).eps)
    x, first = x.detach().float(), first.float()
    sizes = first.abs()
    typical = float(sizes[(sizes > 0) & (sizes < _MASKED)].median().nan_to_num(0.0))
    is_close = torch.allclose(x, first, tolerance, tolerance * typical, equal_nan=True)
    return all(verdict for (verdict,) in group.exchange([is_close]))


def _take_the_first_state(
    generators: list[torch.Generator], group: TensorParallelGroup, *, is_compiled: bool
) -> None:
    """A compiler may draw all of a graph's seeds before this runs, and then it comes too late."""
    is_in_time = not is_compiled or all(map(is_unused, generators))
    for generator in generators:
        generator.set_state(group.exchange_tensor(generator.get_state())[0].clone())
    if is_compiled and not all(verdict for (verdict,) in group.exchange([is_in_time])):
        raise ValueError(
            "the ranks of this compiled tensor-parallel model have drawn different random numbers. "
            "Call torch.manual_seed with one seed on all of them. If the ranks hold different "
            "numbers of heads or features, do not compile dropout on those"
        )


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
