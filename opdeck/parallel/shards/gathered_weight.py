"""The placeholder that other code finds for a sharded weight during a call.

Only a layer's own `forward` sees its shard. Any other code finds a tensor of the full shape. For a
standalone layer, such as the output head, computing with that tensor gathers the weight, and
gradients flow back to the shards. For a column or a row it raises, since the surrounding code holds
only this rank's heads.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any, cast

import torch
from torch import Tensor

from opdeck._utils.schemas import is_composite, written_tensors
from opdeck._utils.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    backward_task,
    make_wrapper,
    tree_map_only,
)
from opdeck.ops.all_reduce.functions import gather_dim
from opdeck.ops.all_reduce.operators import refuse_second_order
from opdeck.parallel.collectives.mappings import gather_from_tensor_parallel_region
from opdeck.parallel.pickling import TensorParallelPart
from opdeck.parallel.ranks.group import TensorParallelGroup

from .local import unwrap_dtensor
from .spec import RangesByRank, join, length, take_shard


def gather_whole(shard: Tensor, dim: int, held: RangesByRank, group: TensorParallelGroup) -> Tensor:
    """All-gathers a tensor, given the ranges that each rank holds. It records no gradient."""
    widths = list(map(length, held))
    if shard.is_meta:
        before, after = shard.shape[:dim], shard.shape[dim + 1 :]
        return join([shard.new_empty(*before, width, *after) for width in widths], dim, held)
    return join(gather_dim(shard, dim, widths, group.process_group).split(widths, dim), dim, held)


@dataclass(frozen=True)
class Gatherer(TensorParallelPart, kind="gatherer"):
    """Gathers one weight's shards. `is_standalone` says whether other code may read the weight."""

    group: TensorParallelGroup
    dim: int
    held: RangesByRank
    is_standalone: bool

    def _arguments(self) -> tuple[object, ...]:
        return self.group, self.dim, self.held, self.is_standalone

    def require_readable(self) -> None:
        """Raises outside a call of the model, where the other ranks would not join a gather."""
        current = self.group.current
        is_in_call = self.group.lock.holder == get_ident() or backward_task() != -1
        is_among_shards = current.is_in_layer or current.positions is not None
        if not (self.is_standalone and is_in_call) or is_among_shards:
            raise unreadable()

    def gather(self, shard: Tensor) -> Tensor:
        if shard.requires_grad and torch.is_grad_enabled():
            widths = list(map(length, self.held))
            return gather_from_tensor_parallel_region(shard, self.group, widths, self.dim)
        return gather_whole(shard, self.dim, self.held, self.group)

    def local_part(self, whole: Tensor) -> Tensor:
        return take_shard(whole, self.dim, self.held[self.group.rank])


def unreadable() -> RuntimeError:
    return RuntimeError(
        "this rank holds only a shard of this tensor-parallel weight. Call its layer, or use "
        "full_tensor() on every rank for the whole, or to_local() for the shard"
    )


class Deferred:
    """A tensor that has no values until an operator needs them."""

    read: Callable[[], Tensor]


class ReadOnly(Deferred, Tensor):
    """A deferred tensor that refuses writes, since a write to gathered values would be lost."""

    _kind: Tensor

    @staticmethod
    def __new__(cls, like: Tensor, read: Callable[[], Tensor]) -> "ReadOnly":
        self = make_wrapper(cls, like.shape, like.stride(), dtype=like.dtype, device=like.device)
        self.read = read
        return self

    def __init__(self, *args: object) -> None:
        # The compiler learns a wrapper's dtype and device from a tensor inside it.
        self._kind = torch.empty((), dtype=self.dtype, device=self.device)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_kind"], None

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], _: None, shape: Sequence[int], strides: Sequence[int]
    ) -> "ReadOnly":
        kind = parts["_kind"]
        self = make_wrapper(cls, shape, strides, dtype=kind.dtype, device=kind.device)
        self.read, self._kind = _refuse, kind
        return self

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype}, {self.device})"

    def tolist(self) -> Any:
        return self.read().tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func.name() in ("aten::detach", "aten::alias"):
            with torch.inference_mode(args[0].is_inference()):
                alias = ReadOnly.__new__(type(args[0]), args[0], args[0].read)
            vars(alias).update(vars(args[0]))
            return alias
        return run_on_gathered(func, args, kwargs or {})


class WholeWeight(ReadOnly):
    """The placeholder for a float weight. `shard` returns the local tensor of the current call."""

    @staticmethod
    def __new__(
        cls,
        like: Tensor,
        gatherer: Gatherer,
        local: "weakref.ref[Tensor]",
        shard: Callable[[], Tensor | None],
    ) -> "WholeWeight":
        self = cast(WholeWeight, ReadOnly.__new__(cls, like, partial(_gathered, gatherer, local)))
        self.gatherer, self.local, self.shard = gatherer, local, shard
        return self

    gatherer: Gatherer
    local: "weakref.ref[Tensor]"
    shard: Callable[[], Tensor | None]
    _trained: "WholeWeight | None" = None

    def to_local(self) -> Tensor:
        shard = self.shard()
        return cast(Tensor, self.local()) if shard is None else unwrap_dtensor(shard)

    def full_tensor(self) -> Tensor:
        return self.gatherer.gather(self.to_local())

    def with_gradient(self, shard: Tensor) -> "WholeWeight":
        """A copy whose gradient flows to `shard`."""
        if not self.gatherer.is_standalone:  # reading it raises, so no gradient can arise
            if self._trained is None:
                self._trained = WholeWeight(self, self.gatherer, self.local, self.shard)
                self._trained.requires_grad_()
            return self._trained
        return _WithGradient.apply(unwrap_dtensor(shard), self.detach)


def run_on_gathered(func: OpOverload, args: Args, kwargs: Kwargs) -> object:
    """Runs an ATen operator, after reading the values of its `Deferred` arguments."""
    if is_composite(func):  # in inference mode these arrive undecomposed
        return func.decompose(*args, **kwargs)
    if any(isinstance(tensor, Deferred) for tensor in written_tensors(func, args, kwargs)):
        raise RuntimeError(
            "this rank holds only a shard of this tensor-parallel weight, so it cannot be changed "
            "in place here. Change its to_local()"
        )
    name = func.overloadpacket.__name__
    needs_values = not (name.startswith("new_") or name.endswith("_like"))
    is_view = func.is_view and isinstance(args[0], Deferred)
    # A view must be an inference tensor exactly if its base is one.
    with torch.inference_mode(args[0].is_inference()) if is_view else contextlib.nullcontext():
        resolve = (lambda tensor: tensor.read()) if needs_values else _without_values
        args, kwargs = tree_map_only(Deferred, resolve, (args, kwargs))
        result = func(*args, **kwargs)
        if is_view:
            return tree_map_only(Tensor, lambda view: ReadOnly(view, lambda: view), result)
    return result


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _gathered(gatherer: Gatherer, local: "weakref.ref[Tensor]") -> Tensor:
    gatherer.require_readable()
    return gatherer.gather(cast(Tensor, local()).detach())


def _refuse() -> Tensor:
    raise unreadable()


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, make: Callable[[], WholeWeight]) -> Tensor:
        whole = make()
        ctx.gatherer, whole.shard = whole.gatherer, lambda: shard
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_order()
        return ctx.gatherer.local_part(grad), None
