"""The ranks that hold one model between them, and their differentiable collectives."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.patching import Need, install_patches
from opdeck.accelerator import get_accelerator, init_distributed
from opdeck.ops.all_reduce import all_reduce_sum
from opdeck.ops.all_reduce.functions import (
    gather_dim,
    gather_last_dim,
    refuse_second_order,
    sum_and_scatter,
)
from opdeck.parallel.shards.spec import Range, Shares, join, length

from .lock import Turns
from .randomness import Streams

_meshes: "weakref.WeakKeyDictionary[Any, dict[tuple[int, str], Any]]" = weakref.WeakKeyDictionary()
_turns: "weakref.WeakKeyDictionary[Any, Turns]" = weakref.WeakKeyDictionary()
_teams: "weakref.WeakValueDictionary[str, TensorParallelGroup]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_ours: list["weakref.ref[Any]"] = []


def is_tensor_parallel_mesh(mesh: Any) -> bool:
    return any(ref() == mesh for ref in _ours)


def team_named(name: str) -> "TensorParallelGroup":
    """An operator can take only the name."""
    return _teams[name]


def mesh_of_size(size: int, device_type: str) -> Any:
    """`size` consecutive ranks. A larger world holds several copies of the model."""
    return world_mesh(size, device_type)["tp"]


def world_mesh(size: int, device_type: str) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    init_distributed()
    world = dist.get_world_size()
    if world % size:
        raise ValueError(
            f"tp_size={size} needs {size} ranks or a multiple of that, and there "
            f"{'is 1' if world == 1 else f'are {world}'}: start the program with "
            f"`torchrun --nproc-per-node {size}`"
        )
    known = _meshes.setdefault(dist.group.WORLD, {})
    if (key := (size, device_type)) not in known:
        shape = {"dp_replicate": world // size, "tp": size} if size < world else {"tp": size}
        sizes, names = tuple(shape.values()), tuple(shape)
        known[key] = init_device_mesh(device_type, sizes, mesh_dim_names=names)
    return known[key]


class TensorParallelGroup:
    """`end_pass` clears what hooks note during a pass. The turns keep that to one thread."""

    def __init__(self, mesh: Any) -> None:
        self.mesh, self.group = mesh, mesh.get_group()
        self.process_group = self.group
        self.size, self.rank = self.group.size(), self.group.rank()
        self.turns = _turns.setdefault(self.group, Turns())
        self.streams = Streams(self.rank, self.size)
        self.name = str(next(_numbers))
        _teams[self.name] = self
        with torch.inference_mode(False):
            self.calls = torch.zeros((), dtype=torch.int64, device="cpu")  # by compiled graphs
        self.has_compiled_parts = False
        self.end_pass()
        _ours[:] = [weakref.ref(mesh), *(ref for ref in _ours if ref() not in (None, mesh))]
        install_patches(Need.TENSOR_PARALLEL_MODEL)

    def end_pass(self) -> None:
        self.streams.common()
        self.entered: dict[int, tuple[Tensor, int, Tensor]] = {}
        self.positions: Sequence[Range] | None = None  # each rank's, in a sequence-parallel block
        self.last_positions: Sequence[Range] | None = None  # the same, between such blocks
        self.scatters = False  # whether a row's sum leaves each rank only its positions
        self.keeps_logits_split = False
        self.is_in_layer = False  # between the hooks of a layer that takes and gives whole values

    def __deepcopy__(self, memo: object) -> "TensorParallelGroup":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"mesh": self.mesh}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TensorParallelGroup.__init__(self, state.get("mesh") or mesh_of_size(state["size"], "cpu"))

    def sum(self, x: Tensor) -> Tensor:
        return all_reduce_sum(x, self.group)

    def enter(self, x: Tensor) -> Tensor:
        """`x` itself. Each rank finds a part of its gradient, and backward sums the parts."""
        return _Enter.apply(x, self) if _is_recorded(x) else x

    def enter_once(self, x: Tensor) -> Tensor:
        """The columns that take one input share one sum."""
        if not (x.requires_grad and torch.is_grad_enabled()):  # inline, as every column asks
            return x
        if torch.compiler.is_compiling():
            return self.enter(x)
        found = self.entered.get(id(x))
        if found is None or found[1] != x._version:
            if len(self.entered) > 8:  # they are called outside any pass
                self.entered.clear()
            found = self.entered[id(x)] = x, x._version, self.enter(x)
        return found[2]

    def gather(self, x: Tensor, widths: Sequence[int], dim: int = -1) -> Tensor:
        """Joins the ranks' parts, for code that then runs alike on every rank."""
        if _is_recorded(x):
            return _Gather.apply(x, self, widths, dim)
        return gather_dim(x, dim, widths, self.group)

    def all_positions(self, x: Tensor) -> Tensor:
        """Like `gather`, but a column that takes the result sums only this rank's positions."""
        widths = self._position_counts()
        if not (self.scatters and _is_recorded(x)) or torch.compiler.is_compiling():
            return self.gather(x, widths, 1)
        whole, entered = _GatherForBoth.apply(x, self, widths)
        self.entered[id(whole)] = whole, whole._version, entered
        return whole

    def own_positions(self, x: Tensor, *, is_partial: bool = False) -> Tensor:
        """This rank's positions of `x`, or of the ranks' sum of it."""
        return _Scatter.apply(x, self, self._position_counts(), is_partial)

    def _position_counts(self) -> list[int]:
        return [stop - start for start, stop in self.positions or ()]

    def whole(self, held: Tensor, dim: int, shares: Shares) -> Tensor:
        """The tensor of which each rank holds those ranges."""
        widths = list(map(length, shares))
        if held.is_meta:
            return join([held.new_empty(_resized(held, dim, n)) for n in widths], dim, shares)
        return join(gather_dim(held, dim, widths, self.group).split(widths, dim), dim, shares)

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, of which each has as many."""
        data = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return self.exchange_tensor(data).tolist()

    def exchange_tensor(self, data: Tensor) -> Tensor:
        """Every rank's copy of a CPU vector, one a row."""
        device = "cpu" if "gloo" in dist.get_backend(self.group) else _device()
        joined = gather_last_dim(data.to(device), [len(data)] * self.size, self.group)
        return joined.cpu().view(self.size, -1)

    def first_ranks(self, x: Tensor) -> Tensor:
        """A copy of the first rank's `x`."""
        values = x.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(values, group=self.group, group_src=0)
        return values

    def exchange_objects(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values


def _device() -> str:
    return get_accelerator().current_device_name()


def _is_recorded(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _resized(x: Tensor, dim: int, size: int) -> list[int]:
    return [size if n == dim else other for n, other in enumerate(x.shape)]


def _own_part(x: Tensor, team: TensorParallelGroup, widths: Sequence[int], dim: int) -> Tensor:
    return x.narrow(dim, sum(widths[: team.rank]), widths[team.rank])


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, team: TensorParallelGroup) -> Tensor:
        ctx.team = team
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_order()
        return ctx.team.sum(grad), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, team: TensorParallelGroup, widths: Sequence[int], dim: int
    ) -> Tensor:
        ctx.about = team, widths, dim
        return gather_dim(x, dim, widths, team.group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order()
        return _own_part(grad, *ctx.about), None, None, None


class _GatherForBoth(torch.autograd.Function):
    """The first result takes whole gradients, and the second each rank's part of them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, team: TensorParallelGroup, widths: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        ctx.about = team, widths
        ctx.set_materialize_grads(False)
        whole = gather_dim(x, 1, widths, team.group)
        return whole, whole.detach()

    @staticmethod
    def backward(ctx: Any, whole: Any, partial: Any) -> tuple[Any, None, None]:
        refuse_second_order()
        team, widths = ctx.about
        grad = None if partial is None else sum_and_scatter(partial, 1, widths, team.group)
        if whole is not None:
            own = _own_part(whole, team, widths, 1)
            grad = own if grad is None else grad + own
        return grad, None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, team: TensorParallelGroup, widths: Sequence[int], is_partial: bool
    ) -> Tensor:
        ctx.about = widths, team.group
        if is_partial:
            return sum_and_scatter(x, 1, widths, team.group)
        return _own_part(x, team, widths, 1).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        refuse_second_order()
        return gather_dim(grad, 1, *ctx.about), None, None, None
