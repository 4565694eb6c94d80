"""Makes sure that the ranks of a model are in the same call, for three numbers from each."""

import inspect
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values, tensors_in
from opdeck._utils.torch_internals import tree_map_only

from .group import TensorParallelGroup
from .randomness import checksum, generators_for, is_unused

# Floats that each rank computed for itself may differ by rounding. The first rank's are used.
_TOLERANCE = 1e-4
_MASKED = 9000  # additive masks use -10,000 or less, which says nothing of the other values' size
_DEEPEST = 3


class Call:
    """`about` tells the method from others, and `arguments` has what it was given, by name."""

    def __init__(self, about: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        self._values = {**about, **leaves_of(arguments)}
        self._notes = {name: _note(value) for name, value in self._values.items()}
        self.digest = zlib.crc32(repr(sorted(self._notes.items())).encode())
        self._firsts: dict[int, Tensor] = {}  # by the id of this rank's tensor

    def agree(
        self, team: TensorParallelGroup, *, may_wait: bool, is_compiled: bool = False
    ) -> None:
        """Also gives every rank the first one's random state. The caller has the turn."""
        team.streams.common()
        generators = generators_for(tensors_in(self._values))
        is_final = not may_wait
        while True:
            state = sum(checksum(generator.get_state()) for generator in generators)
            found = team.exchange([self.digest, is_final, state])
            digests, finals, states = zip(*found, strict=True)
            if len(set(digests)) == 1 or not (difference := self._difference(team)):
                break
            if any(finals):
                raise ValueError(
                    f"the ranks of this split model disagree on {difference}. Every rank must "
                    "make the same call; give different data only to different copies of the model"
                )
            if self.digest != digests[0]:
                is_final = not team.turns.let_pass(digests[0], self.digest)
        if len(set(states)) > 1:
            _take_the_first_state(generators, team, is_compiled=is_compiled)

    def as_on_first_rank(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The call's arguments, with the first rank's values for floats that differ by rounding."""
        if not self._firsts:
            return args, kwargs

        def first(x: Tensor) -> Tensor:
            return _Replaced.apply(x, self._firsts[id(x)]) if id(x) in self._firsts else x

        def replaced(value: Any) -> Any:
            differs = any(id(x) in self._firsts for x in tensors_in(value))
            return tree_map_only(Tensor, first, value) if differs else value

        return tuple(map(replaced, args)), {name: replaced(x) for name, x in kwargs.items()}

    def _difference(self, team: TensorParallelGroup) -> str | None:
        first, *others = everyones = team.exchange_objects(self._notes)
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
                value = self._values[name]
                values = team.first_ranks(value) if value.is_floating_point() else None
                if values is None or not _is_close(value, values, team):
                    return f"{name}: rank {differing[0][0]} has other values than rank 0"
                self._firsts[id(value)] = values
        return None


def by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a method of a class."""
    code = getattr(inspect.unwrap(function), "__code__", None) if args else None
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return {names[n] if n < len(names) else f"argument {n}": x for n, x in enumerate(args)} | kwargs


def leaves_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_leaves("", arguments, _DEEPEST))


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Other objects, such as a streamer, may well be given to one rank alone."""
    if isinstance(value, Tensor | bool | int | float | str):
        yield name, value
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}" if name else key, item, depth - 1)
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item, depth - 1)
    elif hasattr(value, "get_seq_length"):
        yield f"the length of {name}", value.get_seq_length()
    elif hasattr(value, "get_generation_mode"):
        yield from _leaves(name, vars(value), 1)
    elif "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray):
        if torch.compiler.is_compiling() or value.dtype.kind in "biuf":  # it traces only numbers
            yield name, torch.from_numpy(value.copy())  # torch takes no negative stride
    elif depth and hasattr(value, "__dataclass_fields__"):
        for field in value.__dataclass_fields__:
            for path, leaf in _leaves(f"{name}.{field}", getattr(value, field, None), depth - 1):
                # Its floats may be a cache of this rank's heads. Ids and masks never are.
                if isinstance(leaf, Tensor) and not leaf.is_floating_point():
                    yield path, leaf


def _note(value: Any) -> tuple[str, int]:
    if not isinstance(value, Tensor):
        return repr(value), 0
    if value.is_nested or value.layout != torch.strided:
        return f"{value.dtype} {value.layout}", 0
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and has_values(value)
    return f"{value.dtype} {list(value.shape)}", checksum(value) if is_plain else 0


def _is_close(x: Tensor, first: Tensor, team: TensorParallelGroup) -> bool:
    """Value by value. One near zero may carry the rounding of a typical one."""
    tolerance = max(_TOLERANCE, 4 * torch.finfo(x.dtype).eps)
    x, first = x.detach().float(), first.float()
    sizes = first.abs()
    typical = float(sizes[(sizes > 0) & (sizes < _MASKED)].median().nan_to_num(0.0))
    is_close = torch.allclose(x, first, tolerance, tolerance * typical, equal_nan=True)
    return all(verdict for (verdict,) in team.exchange([is_close]))


def _take_the_first_state(
    generators: list[Any], team: TensorParallelGroup, *, is_compiled: bool
) -> None:
    """A compiler may draw all of a graph's seeds before this runs, and then it comes too late."""
    is_in_time = not is_compiled or all(map(is_unused, generators))
    for generator in generators:
        generator.set_state(team.exchange_tensor(generator.get_state())[0].clone())
    if is_compiled and not all(verdict for (verdict,) in team.exchange([is_in_time])):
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
