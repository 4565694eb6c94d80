"""The ranks that hold one model between them, and their differentiable collectives."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck.accelerator import accelerator_for, get_accelerator, init_distributed
from opdeck.ops.all_reduce import all_reduce_sum, gather_last_dim, refuse_second_order

from ._regions import Range

_subgroups: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


class Team:
    """`size` consecutive ranks. A larger world holds several copies of the model."""

    def __init__(self, size: int) -> None:
        init_distributed()
        world = dist.get_world_size()
        if world % size:
            raise ValueError(
                f"tp_size={size} needs {size} ranks or a multiple of that, and there "
                f"{'is 1' if world == 1 else f'are {world}'}: start the program with "
                f"`torchrun --nproc-per-node {size}`"
            )
        self.size, self.rank, self.group = size, dist.get_rank() % size, None
        if size < world:
            known = _subgroups.setdefault(dist.group.WORLD, {})
            if size not in known:
                known[size] = dist.new_subgroups(size)[0]
            self.group = known[size]

    def __deepcopy__(self, memo: object) -> "Team":
        return self

    def sum(self, x: Tensor) -> Tensor:
        return all_reduce_sum(x, self.group)

    def enter(self, x: Tensor) -> Tensor:
        """`x` itself. Each rank finds a part of its gradient, and backward sums the parts."""
        return _Enter.apply(x, self) if x.requires_grad and torch.is_grad_enabled() else x

    def gather(self, x: Tensor, shares: Sequence[Range]) -> Tensor:
        """Joins the ranks' shares of the last dimension."""
        if x.requires_grad and torch.is_grad_enabled():
            return _Gather.apply(x, self, shares)
        return gather_last_dim(x, [stop - start for start, stop in shares], self.group)

    def exchange(self, data: Tensor) -> Tensor:
        """Every rank's copy of a short CPU vector, one a row."""
        device = "cpu" if "gloo" in dist.get_backend(self.group) else _device()
        joined = gather_last_dim(data.to(device), [len(data)] * self.size, self.group)
        return joined.cpu().view(self.size, -1)

    def agree_on_randomness(self, device: torch.device) -> None:
        """Gives every rank the first rank's state of the device's default generator."""
        if torch.compiler.is_compiling() or device.type == "meta":
            return
        if device.type == "cpu":
            torch.set_rng_state(self.exchange(torch.get_rng_state())[0])
        elif (own := accelerator_for(device.type)) and not own.is_current_stream_capturing():
            own.set_rng_state(self.exchange(own.get_rng_state(device.index))[0], device.index)


def _device() -> str:
    return get_accelerator().current_device_name()


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, team: Team) -> Tensor:
        ctx.team = team
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_order()
        return ctx.team.sum(grad), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, team: Team, shares: Sequence[Range]) -> Tensor:
        ctx.start, ctx.stop = shares[team.rank]
        return team.gather(x.detach(), shares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_order()
        return grad[..., ctx.start : ctx.stop], None, None
