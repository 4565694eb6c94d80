"""Makes sure that the ranks of a model are in the same call, for three numbers from each."""

import inspect
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opdeck._tensors import has_values

from ._randomness import checksum, generator_of
from ._team import Team

# Floats that each rank computed for itself may differ by rounding.
_TOLERANCE = 1e-4
_DEEPEST = 3


class Call:
    """`about` tells the method from others, and `arguments` has what it was given, by name."""

    def __init__(self, about: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        self._values = {**about, **dict(_leaves("", arguments, _DEEPEST))}
        self._notes = {name: _note(value) for name, value in self._values.items()}
        self.digest = zlib.crc32(repr(sorted(self._notes.items())).encode())

    def agree(self, team: Team, *, may_wait: bool) -> None:
        """Also gives every rank the first one's random state. The caller has the turn."""
        team.streams.common()
        tensors = (value for value in self._values.values() if isinstance(value, Tensor))
        generator = generator_of(next((t.device for t in tensors), torch.device("cpu")))
        is_final = not may_wait
        while True:
            state = None if generator is None else generator.get_state()
            found = team.exchange([self.digest, is_final, 0 if state is None else checksum(state)])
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
        if len(set(states)) > 1 and state is not None:
            generator.set_state(team.exchange_tensor(state)[0].clone())

    def _difference(self, team: Team) -> str | None:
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
            if differing and not _is_close(self._values[name], team):
                return f"{name}: rank {differing[0][0]} has other values than rank 0"
        return None


def by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a method of a class."""
    code = getattr(inspect.unwrap(function), "__code__", None) if args else None
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return {names[n] if n < len(names) else f"argument {n}": x for n, x in enumerate(args)} | kwargs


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


def _note(value: Any) -> tuple[str, int]:
    if not isinstance(value, Tensor):
        return repr(value), 0
    if value.is_nested or value.layout != torch.strided:
        return f"{value.dtype} {value.layout}", 0
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and has_values(value)
    return f"{value.dtype} {list(value.shape)}", checksum(value) if is_plain else 0


def _is_close(x: Tensor, team: Team) -> bool:
    if not x.is_floating_point():
        return False
    tolerance = max(_TOLERANCE, torch.finfo(x.dtype).eps)
    x = x.detach().float().nan_to_num(0.0, 1e18, -1e18).clamp(-1e18, 1e18)
    mean = team.sum(x) / team.size
    is_close = bool((x - mean).norm() <= tolerance * mean.norm())
    return all(verdict for (verdict,) in team.exchange([is_close]))
