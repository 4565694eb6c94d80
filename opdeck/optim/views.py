"""Complex tensors and DTensors, seen as the plain real tensors that a kernel takes."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck.ops.all_reduce import all_reduce_sum

from .eight_bit import local_of, own_offsets

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor

Lists = list[list[Tensor]]


def plain_tensors(lists: Lists) -> Lists:
    """The operator's lists as plain real tensors, or `lists` itself if they already are."""
    first = lists[0][0]
    if type(first) in (Tensor, torch.nn.Parameter) and not first.is_complex():
        return lists
    with torch.no_grad():
        return _unwrapped(lists)


def _unwrapped(lists: Lists) -> Lists:
    first = lists[0][0]
    if is_dtensor(first):
        values, grads, *states, offsets, steps = lists
        params = cast("list[DTensor]", values)  # they are all of one type
        shards = [list(map(_shard_of_state, tensors, params)) for tensors in (values, *states)]
        lists = [shards[0], list(map(_shard_of_grad, grads, params)), *shards[1:]]
        lists += [list(map(own_offsets, offsets, params)), steps]
    if first.is_complex():
        real = ([torch.view_as_real(t.resolve_conj()) for t in ts] for ts in lists[:-2])
        lists = [*real, *lists[-2:]]
    return lists


@torch.no_grad()
def finish_step(lists: Lists, grad_scale: Tensor | None) -> None:
    """Mark the parameters as changed, and unscale each gradient of which the kernel saw a copy."""
    torch.autograd.graph.increment_version(lists[0])
    if grad_scale is None:
        return
    for param, grad in zip(lists[0], lists[1], strict=True):
        if grad.is_conj() or (is_dtensor(param) and not _placed_alike(grad, param)):
            local_of(grad).div_(grad_scale)


def all_reduce_norms(params: list[Tensor], squares: Tensor) -> None:
    """Sum each parameter's row of squared norms over the ranks that shard that parameter."""
    by_group: dict[ProcessGroup, list[int]] = {}
    for index, param in enumerate(cast("list[DTensor]", params)):
        for dim, placement in enumerate(param.placements):
            if not placement.is_replicate():
                by_group.setdefault(param.device_mesh.get_group(dim), []).append(index)
    for group, rows in by_group.items():
        squares[rows] = all_reduce_sum(squares[rows], group)


def _placed_alike(tensor: Tensor, param: "DTensor") -> bool:
    return (
        is_dtensor(tensor)
        and tensor.placements == param.placements
        and tensor.device_mesh == param.device_mesh
    )


def _shard_of_state(tensor: Tensor, param: "DTensor") -> Tensor:
    if any(placement.is_partial() for placement in param.placements):
        raise RuntimeError(f"opdeck: a parameter cannot be a partial sum: {param.placements}")
    if not _placed_alike(tensor, param):
        raise RuntimeError(
            f"opdeck: a parameter is placed as {param.placements}, and its optimizer state as "
            f"{getattr(tensor, 'placements', 'a plain tensor')}: they must be placed alike"
        )
    return local_of(tensor)


def _shard_of_grad(grad: Tensor, param: "DTensor") -> Tensor:
    if not is_dtensor(grad):
        raise RuntimeError("opdeck: the gradient of a DTensor parameter must be a DTensor")
    if not _placed_alike(grad, param):  # such as the partial sums of a sequence-parallel norm
        grad = grad.redistribute(param.device_mesh, param.placements)
    return local_of(grad)
