"""Clipping by the whole model's norm."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck.ops.all_reduce import all_reduce_sum
from opdeck.parallel.shards.local import unwrapped

_Groups = tuple[dist.ProcessGroup, ...]  # those over which a gradient is sharded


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
    by_groups: dict[_Groups, list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            if (grad := _settled(parameter.grad, parameter)) is not parameter.grad:
                parameter.grad = grad
            values = grad.values() if grad.is_sparse else unwrapped(grad)
            by_groups.setdefault(_groups_of(grad), []).append(values)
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


def _settled(grad: Tensor, parameter: Tensor) -> Tensor:
    """The parts of each value add up before they count: a sparse row's, or those of the ranks."""
    if grad.is_sparse:
        return grad.coalesce()
    if is_dtensor(grad) and is_dtensor(parameter) and any(p.is_partial() for p in grad.placements):
        return grad.redistribute(placements=parameter.placements)
    return grad


def _groups_of(grad: Tensor) -> _Groups:
    if not is_dtensor(grad):
        return ()
    dims = (dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate())
    return tuple(map(grad.device_mesh.get_group, dims))


def _norm(grads: list[Tensor], order: float, groups: _Groups) -> Tensor:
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
