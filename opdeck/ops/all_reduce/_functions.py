"""Collectives that take shared memory where they can, and the process group otherwise.

Nothing that picks the route may differ between ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from opdeck._tensors import FLOAT_TYPES

from ._channel import SLOT_BYTES, Channel, channel_of


def all_reduce_sum(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum of every rank's `x`, as a new tensor that has the same bits on every rank.

    The ranks are taken to go on to compute the same loss, so the gradient passes through as it is.
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _Sum.apply(x, group)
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
    channel = _channel(x, group) if widest * x.element_size() <= SLOT_BYTES else None
    if channel is None:
        padded = F.pad(x, (0, widest - x.shape[-1]))
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[..., :n] for part, n in zip(parts, widths, strict=True)], dim=-1)
    out = x.new_empty((*x.shape[:-1], sum(widths)))
    channel.gather(out, x, widest)
    return out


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
