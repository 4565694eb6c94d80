"""Between a DTensor and this rank's plain part of it, differentiably and with no dispatch."""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import is_dtensor
from opdeck._utils.torch_internals import dtensor_spec, local_tensor, new_dtensor, new_dtensor_spec

from .spec import Ranges, take_shard

USES = "_opdeck_uses"  # on a module: {parameter name: Use}


def unwrapped(tensor: Any) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    if torch.compiler.is_compiling():
        return tensor.to_local()
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    return _ToLocal.apply(tensor) if is_recorded else local_tensor(tensor)


def as_dtensor(local: Tensor, mesh: Any, dim: int | None = None, size: int = 0) -> Any:
    """This rank's chunk of `size` things along `dim`; with no `dim`, its copy of the whole."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    shape = [size if n == dim else other for n, other in enumerate(local.shape)]
    placement = Replicate() if dim is None else Shard(dim)
    if torch.compiler.is_compiling():
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, mesh, [placement], shape=torch.Size(shape), stride=strides)
    spec = new_dtensor_spec(mesh, placement, shape, local.dtype)
    return _FromLocal.apply(local.contiguous(), spec)


class Use:
    """How a rank uses a parameter that all hold whole, where it finds only part of the gradient.

    With `ranges`, it computes on those alone. With `during`, only while that attribute of the
    team is set.
    """

    def __init__(self, dim: int = 0, ranges: Ranges = (), during: str | None = None) -> None:
        self.dim, self.ranges, self.during = dim, ranges, during
        self._taken: Tensor | None = None

    def __call__(self, whole: Tensor, team: Any) -> Tensor:
        if self.during is None or getattr(team, self.during):
            whole = team.enter(whole)
        if not self.ranges:
            return whole
        taken = take_shard(whole, self.dim, self.ranges)
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return taken
        # A graph reads the same memory at each replay.
        kept = self._taken
        if kept is None or (kept.dtype, kept.device) != (taken.dtype, taken.device):
            with torch.inference_mode(False):
                kept = self._taken = torch.empty_like(taken)
        return kept.copy_(taken)


def uses_of(module: nn.Module) -> dict[str, Use]:
    return vars(module).get(USES, {})


def set_use(module: nn.Module, name: str, use: Use | None) -> None:
    uses = {key: other for key, other in uses_of(module).items() if key != name}
    vars(module)[USES] = uses if use is None else {**uses, name: use}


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
    def forward(ctx: Any, local: Tensor, spec: Any) -> Tensor:
        ctx.placements = spec.placements
        return new_dtensor(local.detach(), spec)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor, None]:
        if grad.placements != ctx.placements:
            grad = grad.redistribute(placements=ctx.placements)
        return grad.to_local(), None
