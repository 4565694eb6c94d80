"""Checks that all ranks call a model with the same arguments.

The usual case costs one exchange of three integers: a digest of the arguments, a flag, and a
checksum of the random state. Only if the digests differ do the ranks compare argument by argument.

Tensors, NumPy arrays, numbers and strings are compared, also inside lists and dicts, as are the
integer and boolean tensors in a dataclass. If a float tensor differs only by rounding, all ranks
use rank 0's values, except in a compiled call. If the difference comes from threads that reached
the model in another order, the other ranks follow rank 0's order.
"""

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

# Float tensors that each rank computed for itself may differ by this much.
_TOLERANCE = 1e-4
_MASKED = 9000  # additive masks use -10,000 or less, which says nothing of the other values' size
_MAX_DEPTH = 3


class Call:
    """One call of a model. `values` holds what is compared, under the names that errors show."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values
        self._fingerprints = {name: _fingerprint(value) for name, value in self._values.items()}
        self.digest = zlib.crc32(repr(sorted(self._fingerprints.items())).encode())
        self._rank0_values: dict[int, Tensor] = {}  # by the id of this rank's tensor

    def agree(
        self, group: TensorParallelGroup, *, may_wait: bool, is_compiled: bool = False
    ) -> None:
        """Raises `ValueError` unless all ranks make this call, and syncs their random state.

        The caller holds the lock. With `may_wait`, another thread's call may run first.
        """
        group.rng.use_shared()
        generators = generators_for(tensors_in(self._values))
        is_final = not may_wait
        while True:
            state = sum(checksum(generator.get_state()) for generator in generators)
            found = group.exchange([self.digest, is_final, state])
            digests, finals, states = zip(*found, strict=True)
            difference = None if len(set(digests)) == 1 else self._difference(group)
            if difference is None:
                break
            if any(finals):
                raise ValueError(
                    f"the ranks of this tensor-parallel model disagree on {difference}. Every rank "
                    "must make the same call; give different data only to different replicas of "
                    "the model"
                )
            if self.digest != digests[0]:
                is_final = not group.lock.yield_to(digests[0], self.digest)
        if len(set(states)) > 1:
            _broadcast_random_state(generators, group, is_compiled=is_compiled)

    def as_on_first_rank(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The call's arguments, with rank 0's values for float tensors that differ by rounding."""
        if not self._rank0_values:
            return args, kwargs

        def first(x: Tensor) -> Tensor:
            return (
                _Replaced.apply(x, self._rank0_values[id(x)]) if id(x) in self._rank0_values else x
            )

        def replaced(value: object) -> object:
            differs = any(id(x) in self._rank0_values for x in tensors_in(value))
            return tree_map_only(Tensor, first, value) if differs else value

        return tuple(map(replaced, args)), {name: replaced(x) for name, x in kwargs.items()}

    def _difference(self, group: TensorParallelGroup) -> str | None:
        """Describes the first argument that differs by more than rounding, if there is one."""
        gathered = group.exchange_objects(self._fingerprints)
        first, *others = gathered
        for name in dict.fromkeys(name for fingerprints in gathered for name in fingerprints):
            own = first.get(name, ("nothing", 0))
            differing = [
                (rank, fingerprint)
                for rank, fingerprints in enumerate(others, 1)
                if (fingerprint := fingerprints.get(name, ("nothing", 0))) != own
            ]
            for rank, fingerprint in differing:
                if fingerprint[0] != own[0]:
                    return f"{name}: rank 0 has {own[0]}, and rank {rank} has {fingerprint[0]}"
            if differing:
                value = cast(Tensor, self._values[name])  # only tensors have a checksum
                values = group.broadcast(value) if value.is_floating_point() else None
                if values is None or not _is_close(value, values, group):
                    return f"{name}: rank {differing[0][0]} has other values than rank 0"
                self._rank0_values[id(value)] = values
        return None


@contextlib.contextmanager
def holding_lock(group: TensorParallelGroup, call: Call | None = None) -> Iterator[None]:
    """Holds the group's lock. With `call`, it also waits until every rank makes that call."""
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
    return dict(_leaves("", arguments, _MAX_DEPTH, conventions))


def _leaves(
    name: str, value: Any, depth: int, conventions: CallConventions
) -> Iterator[tuple[str, object]]:
    """The comparable values inside an argument. Other objects, such as a streamer, may differ."""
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
        if torch.compiler.is_compiling() or value.dtype.kind in "biuf":  # dynamo cannot read kind
            yield name, torch.from_numpy(value.copy())  # torch takes no negative stride
    elif depth and hasattr(value, "__dataclass_fields__"):
        for field in value.__dataclass_fields__:
            item = getattr(value, field, None)
            for path, leaf in _leaves(f"{name}.{field}", item, depth - 1, conventions):
                # Its floats may be a KV cache of this rank's heads. Ids and masks never are.
                if isinstance(leaf, Tensor) and not leaf.is_floating_point():
                    yield path, leaf


def _fingerprint(value: object) -> tuple[str, int]:
    """A description of the value and, for a tensor, a checksum of its contents."""
    if not isinstance(value, Tensor):
        return repr(value), 0
    if value.is_nested or value.layout != torch.strided:
        return f"{value.dtype} {value.layout}", 0
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and has_values(value)
    return f"{value.dtype} {list(value.shape)}", checksum(value) if is_plain else 0


def _is_close(x: Tensor, first: Tensor, group: TensorParallelGroup) -> bool:
    """Whether `x` is elementwise close to `first` on every rank.

    The absolute tolerance follows the median magnitude, since a value near zero may carry the
    rounding error of a typical one.
    """
    tolerance = max(_TOLERANCE, 4 * torch.finfo(x.dtype).eps)
    x, first = x.detach().float(), first.float()
    sizes = first.abs()
    typical = float(sizes[(sizes > 0) & (sizes < _MASKED)].median().nan_to_num(0.0))
    is_close = torch.allclose(x, first, tolerance, tolerance * typical, equal_nan=True)
    return all(verdict for (verdict,) in group.exchange([is_close]))


def _broadcast_random_state(
    generators: list[torch.Generator], group: TensorParallelGroup, *, is_compiled: bool
) -> None:
    """Gives all ranks rank 0's random state.

    A compiled graph may have drawn all its seeds before this runs. That is certain not to have
    happened only if the generators are unused, so otherwise a compiled call raises.
    """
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
    """Returns `values` in forward, and passes the gradient to `x` in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
