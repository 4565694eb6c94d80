"""Converts between a DTensor and its local tensor, differentiably and without dispatch."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import dtensor_spec, local_tensor, new_dtensor, new_dtensor_spec

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    from opdeck._utils.torch_internals import DTensorSpec


def unwrap_dtensor(tensor: Tensor) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    if torch.compiler.is_compiling():
        return tensor.to_local()
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    return _ToLocal.apply(tensor) if is_recorded else local_tensor(tensor)


def as_dtensor(
    local: Tensor, mesh: "DeviceMesh", dim: int | None = None, size: int = 0
) -> "DTensor":
    """A DTensor of length `size` along `dim` with `local` as a chunk, or else a replicated one."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    shape = [size if n == dim else other for n, other in enumerate(local.shape)]
    placement = Replicate() if dim is None else Shard(dim)
    if torch.compiler.is_compiling():
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, mesh, [placement], shape=torch.Size(shape), stride=strides)
    spec = new_dtensor_spec(mesh, placement, shape, local.dtype)
    return _FromLocal.apply(local.contiguous(), spec)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.spec = dtensor_spec(tensor)
        ctx.set_materialize_grads(False)
        return local_tensor(tensor).view_as(local_tensor(tensor))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else new_dtensor(grad.detach().contiguous(), ctx.spec)


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: "DTensorSpec") -> Tensor:
        ctx.placements = spec.placements
        return new_dtensor(local.detach(), spec)

    @staticmethod
    def backward(ctx: Any, grad: "DTensor") -> tuple[Tensor, None]:
        if grad.placements != ctx.placements:
            grad = grad.redistribute(placements=ctx.placements)
        return grad.to_local(), None
