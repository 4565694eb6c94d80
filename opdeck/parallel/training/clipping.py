"""Clipping by the whole model's norm."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck.ops.all_reduce import all_reduce_sum
from opdeck.parallel.shards.local import unwrapped


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Like torch's, for any mix of DTensors on any meshes and plain tensors. Every rank calls it.

    A plain gradient is taken to be the same on every rank, and may be sparse. It returns the norm
    as a plain tensor.
    """
    if not (order := float(norm_type)) > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type!r}")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, and is {max_norm!r}")
    by_groups: dict[tuple[Any, ...], list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            groups = _settled(parameter)
            by_groups.setdefault(groups, []).append(_values(parameter))
    norms = [_norm(grads, order, groups) for groups, grads in by_groups.items()]
    if not norms:
        return torch.tensor(0.0)
    total = torch.linalg.vector_norm(torch.stack([n.to(norms[0].device) for n in norms]), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    if not (scale.is_cpu and scale == 1):  # elsewhere, looking would wait for the device
        for grad in (grad for grads in by_groups.values() for grad in grads):
            grad.mul_(scale.to(grad.device))
    return total


def _values(parameter: Any) -> Tensor:
    """This rank's values of the gradient, to be measured and scaled in place."""
    if not parameter.grad.is_sparse:
        return unwrapped(parameter.grad)
    parameter.grad = parameter.grad.coalesce()  # a row's entries add up before they count
    return parameter.grad.values()


def _settled(parameter: Any) -> tuple[Any, ...]:
    """Sums a gradient that is partial, and gives the groups of ranks that hold its parts."""
    if not is_dtensor(grad := parameter.grad):
        return ()
    if any(placement.is_partial() for placement in grad.placements):
        grad = parameter.grad = grad.redistribute(placements=parameter.placements)
    split = (dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate())
    return tuple(map(grad.device_mesh.get_group, split))


def _norm(grads: list[Tensor], order: float, groups: tuple[Any, ...]) -> Tensor:
    device = grads[0].device
    each = [
        torch.linalg.vector_norm(g, order, dtype=torch.promote_types(g.dtype, torch.float32))
        for g in grads
        if g.numel()
    ]
    norms = torch.stack([norm.to(device) for norm in each] or [torch.zeros((), device=device)])
    norm = torch.linalg.vector_norm(norms, order)
    for group in groups:  # each rank's norm in a place of its own, since powers could overflow
        everyones = norm.new_zeros(group.size())
        everyones[dist.get_rank(group)] = norm
        norm = torch.linalg.vector_norm(all_reduce_sum(everyones, group), order)
    return norm
