"""Collectives that take shared memory where they can, and the process group otherwise.

Nothing that picks the route may differ between ranks.
"""

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck._utils.torch_internals import dispatch_modes

from .channel import SLOT_BYTES, Channel, channel_of


def all_reduce_sum(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum of every rank's `x`, as a new tensor that has the same bits on every rank.

    The ranks are taken to go on to compute the same loss, so the gradient passes through as it is.
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _Sum.apply(x, group)
    if _is_being_captured(x):
        return torch.ops.opdeck_ranks.sum(x, _name_of(group))
    channel = _channel(x, group) if x.dtype in FLOAT_TYPES else None
    if channel is None:
        out = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(out, group=group)
        return out
    x = x.contiguous()
    out = torch.empty_like(x)
    channel.sum(out, x)
    return out


def gather_last_dim(x: Tensor, widths: Sequence[int], group: dist.ProcessGroup | None) -> Tensor:
    """Every rank's `x` side by side, given their last dimensions. It records no gradient."""
    x, widest = x.detach().contiguous(), max(widths)
    if _is_being_captured(x):
        return torch.ops.opdeck_ranks.gather(x, widths, _name_of(group))
    channel = _channel(x, group) if widest * x.element_size() <= SLOT_BYTES else None
    if channel is None:
        padded = F.pad(x, (0, widest - x.shape[-1]))
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[..., :n] for part, n in zip(parts, widths, strict=True)], dim=-1)
    out = x.new_empty((*x.shape[:-1], sum(widths)))
    channel.gather(out, x, widest)
    return out


def gather_dim(x: Tensor, dim: int, widths: Sequence[int], group: Any) -> Tensor:
    """Like `gather_last_dim`, along any dimension."""
    if (dim := dim % x.dim()) == x.dim() - 1:
        return gather_last_dim(x, widths, group)
    inner = x.shape[dim + 1 :]
    if max(widths) * inner.numel() * x.element_size() > SLOT_BYTES:
        return gather_last_dim(x.movedim(dim, -1), widths, group).movedim(-1, dim).contiguous()
    joined = gather_last_dim(x.flatten(dim), [n * inner.numel() for n in widths], group)
    return joined.unflatten(-1, (sum(widths), *inner))


def sum_and_scatter(x: Tensor, dim: int, widths: Sequence[int], group: Any) -> Tensor:
    """This rank's width of the sum along `dim`. It records no gradient."""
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


# A recorded graph holds each collective as one operator, and so runs it anew at each replay.
_LIBRARY = torch.library.Library("opdeck_ranks", "DEF")
_LIBRARY.define("sum(Tensor x, str group) -> Tensor")
_LIBRARY.define("gather(Tensor x, int[] widths, str group) -> Tensor")
_LIBRARY.impl("sum", lambda x, name: _unobserved(all_reduce_sum, x, _named[name]), "CPU")
_LIBRARY.impl("gather", lambda x, n, name: _unobserved(gather_last_dim, x, n, _named[name]), "CPU")
_named: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_is_in_operator = ContextVar("is_in_operator", default=False)


def _is_being_captured(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or not dispatch_modes():
        return False
    return type(x) is Tensor and x.is_cpu and dist.is_initialized() and not _is_in_operator.get()


def _unobserved(collective: Any, x: Tensor, *args: Any) -> Tensor:
    token = _is_in_operator.set(True)
    try:
        return collective(x.detach(), *args)
    finally:
        _is_in_operator.reset(token)


def _name_of(group: Any) -> str:
    group = dist.group.WORLD if group is None else group
    _named[group.group_name] = group
    return group.group_name


def _channel(x: Tensor, group: dist.ProcessGroup | None) -> Channel | None:
    # A compiler may copy the tensors that an operator writes, and a copy is not shared.
    if torch.compiler.is_compiling() or not x.is_cpu:
        return None
    if group is None:
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise RuntimeError(
            "opdeck: this process is in no such process group; call opdeck.init_distributed() first"
        )
    return channel_of(group)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        return all_reduce_sum(x.detach(), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_order()
        return grad, None


def refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("opdeck: create_graph=True is not supported across ranks")
