"""Collectives that use shared memory where they can, and the process group otherwise.

All ranks must choose the same route, so the choice may depend only on what they have in common.
"""

import weakref
from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck._utils.torch_internals import dispatch_modes

from . import operators
from .by_name import register_ranks
from .channel import SLOT_BYTES, Channel, channel_of

Group: TypeAlias = "dist.ProcessGroup | None"


def all_reduce_sum(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Sums `x` over the ranks, into a new tensor that has the same bits on every rank.

    float32, bfloat16 and float16 CPU tensors are summed in float32 through shared memory, if all
    ranks are one user's processes on one Linux or Windows host and the native kernel is available.
    That memory is 2 MB for each rank, and the system frees it when the last rank ends, even if it
    is killed. In all other cases, and under `torch.compile`, the process group does the sum.

    The gradient passes through unchanged, which assumes that all ranks compute the same loss.

    Args:
        x: A tensor of the same shape and dtype on every rank.
        group: The process group. The default is the group of all ranks.

    Raises:
        RuntimeError: In shared memory, if the ranks pass different sizes or dtypes, if another
            rank has exited, or once the process group's timeout has passed. Later sums in the
            same group then fail too.
    """
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    if needs_grad and torch.compiler.is_compiling():
        # The compiler keeps torch's own collective in order. Autograd sees only the copy.
        out = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(out.detach(), group=group)
        return out
    if needs_grad or _is_being_captured(x):
        return operators.all_reduce(x, _name_of(group))
    return _sum(x, group)


def gather_last_dim(x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
    """Concatenates every rank's `x` along the last dimension, whose sizes are `widths`.

    It records no gradient.
    """
    x = x.detach().contiguous()
    if _is_being_captured(x):
        return operators.all_gather(x, widths, _name_of(group))
    return _gather(x, widths, group)


def gather_dim(x: Tensor, dim: int, widths: Sequence[int], group: Group) -> Tensor:
    """Like `gather_last_dim`, along any dimension."""
    if (dim := dim % x.dim()) == x.dim() - 1:
        return gather_last_dim(x, widths, group)
    inner = x.shape[dim + 1 :]
    if max(widths) * inner.numel() * x.element_size() > SLOT_BYTES:
        return gather_last_dim(x.movedim(dim, -1), widths, group).movedim(-1, dim).contiguous()
    joined = gather_last_dim(x.flatten(dim), [n * inner.numel() for n in widths], group)
    return joined.unflatten(-1, (sum(widths), *inner))


def sum_and_scatter(x: Tensor, dim: int, widths: Sequence[int], group: Group) -> Tensor:
    """A reduce-scatter along `dim`, into parts of sizes `widths`. It records no gradient."""
    x, rank = x.detach(), dist.get_rank(group)
    if torch.compiler.is_compiling() or (x.dtype in FLOAT_TYPES and _channel(x, group)):
        return all_reduce_sum(x, group).split(list(widths), dim)[rank].clone()
    parts = x.movedim(dim, 0).split(list(widths))
    padded = x.new_zeros(len(widths), max(widths), *parts[0].shape[1:])
    for place, part in zip(padded, parts, strict=True):
        place[: len(part)] = part
    out = torch.empty_like(padded[0])
    dist.reduce_scatter(out, list(padded), group=group)
    return out[: widths[rank]].movedim(0, dim).contiguous()


def _sum(x: Tensor, group: Group) -> Tensor:
    channel = _channel(x, group) if x.dtype in FLOAT_TYPES else None
    if channel is None:
        out = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(out, group=group)
        return out
    x = x.contiguous()
    out = torch.empty_like(x)
    channel.sum(out, x)
    return out


def _gather(x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
    widest = max(widths)
    channel = _channel(x, group) if widest * x.element_size() <= SLOT_BYTES else None
    if channel is None:
        padded = F.pad(x, (0, widest - x.shape[-1]))
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[..., :n] for part, n in zip(parts, widths, strict=True)], dim=-1)
    out = x.new_empty((*x.shape[:-1], sum(widths)))
    channel.gather(out, x, widest)
    return out


def _channel(x: Tensor, group: Group) -> Channel | None:
    # A compiler may copy the tensors that an operator writes, and a copy is not shared.
    if torch.compiler.is_compiling() or not x.is_cpu:
        return None
    return channel_of(group if isinstance(group, dist.ProcessGroup) else _world(group))


def _world(group: Group) -> dist.ProcessGroup:
    """The default group, for None. torch gives a group's non-members an integer, which raises."""
    if group is None and (world := dist.group.WORLD) is not None:
        return world
    raise RuntimeError(
        "opdeck: this process is in no such process group; call opdeck.init_distributed() first"
    )


def _is_being_captured(x: Tensor) -> bool:
    """A recorded graph holds each collective as one operator, and runs it anew at each replay."""
    if torch.compiler.is_compiling() or not dispatch_modes():
        return False
    return type(x) is Tensor and x.is_cpu and dist.is_initialized()


class _NamedGroup:
    """A process group as the operators know it. It does not keep the group alive."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.name = register_ranks(self)

    def sum(self, x: Tensor) -> Tensor:
        return _sum(x, self._group())

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return _gather(x, widths, self._group())


_named: "weakref.WeakKeyDictionary[dist.ProcessGroup, _NamedGroup]" = weakref.WeakKeyDictionary()


def _name_of(group: Group) -> str:
    group = group if isinstance(group, dist.ProcessGroup) else _world(group)
    if group not in _named:
        _named[group] = _NamedGroup(group)
    return _named[group].name
