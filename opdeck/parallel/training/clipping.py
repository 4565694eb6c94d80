"""Gradient clipping by the norm over all shards."""

from collections.abc import Iterable
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck.ops.all_reduce import all_reduce_sum
from opdeck.parallel.shards.local import unwrap_dtensor

_Groups = tuple[dist.ProcessGroup, ...]  # those over which a gradient is sharded


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clips gradients in place by their total norm, like `torch.nn.utils.clip_grad_norm_`.

    Unlike torch's function, it accepts any mix of plain tensors and DTensors on any meshes. Every
    rank must call it. A plain gradient is assumed to be the same on every rank, and may be sparse.

    Args:
        parameters: The parameters whose gradients are clipped.
        max_norm: The largest total norm to allow.
        norm_type: The order of the norm. It must be positive, and may be `float("inf")`.
        error_if_nonfinite: Whether to raise `RuntimeError` if the norm is infinite or NaN.

    Returns:
        The total norm before clipping, as a plain tensor.
    """
    if not (order := float(norm_type)) > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type!r}")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, and is {max_norm!r}")
    by_groups: dict[_Groups, list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            if (grad := _fully_summed(parameter.grad, parameter)) is not parameter.grad:
                parameter.grad = grad
            values = grad.values() if grad.is_sparse else unwrap_dtensor(grad)
            by_groups.setdefault(_groups_of(grad), []).append(values)
    norms = [_norm(grads, order, groups) for groups, grads in by_groups.items()]
    if not norms:
        return torch.tensor(0.0)
    total = torch.linalg.vector_norm(torch.stack([n.to(norms[0].device) for n in norms]), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    if not (scale.is_cpu and scale == 1):  # on a device, reading it would synchronize
        for grad in chain.from_iterable(by_groups.values()):
            grad.mul_(scale.to(grad.device))
    return total


def _fully_summed(grad: Tensor, parameter: Tensor) -> Tensor:
    """Sums a sparse gradient's duplicate rows, or a `Partial` gradient's terms, before the norm."""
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
    for group in groups:  # gather the ranks' norms, since summing their powers could overflow
        gathered = norm.new_zeros(group.size())
        gathered[dist.get_rank(group)] = norm
        norm = torch.linalg.vector_norm(all_reduce_sum(gathered, group), order)
    return norm
