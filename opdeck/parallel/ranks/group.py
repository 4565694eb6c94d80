"""The ranks that hold one model between them."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.patching import Need, install_patches
from opdeck.accelerator import get_accelerator
from opdeck.ops.all_reduce.functions import gather_last_dim
from opdeck.parallel.pickling import TensorParallelPart

from .lock import CallLock
from .mesh import note_in_use
from .rng import RngStreams

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Value = TypeVar("Value")

_locks: "weakref.WeakKeyDictionary[dist.ProcessGroup, CallLock]" = weakref.WeakKeyDictionary()


@dataclass
class ForwardPass:
    """What the layers tell each other during one pass. The lock keeps that to one thread."""

    # By its id, a tensor that has been copied to the region: itself, its version and the copy.
    copied: dict[int, tuple[Tensor, int, Tensor]] = field(default_factory=dict)
    positions: Sequence[int] | None = None  # how many each rank has, in a sequence-parallel block
    last_positions: Sequence[int] | None = None  # the same, between such blocks
    scatters: bool = False  # whether a row's sum leaves each rank only its positions
    keeps_logits_sharded: bool = False
    is_in_layer: bool = False  # between the hooks of a layer that takes and gives whole values


class TensorParallelGroup(TensorParallelPart, kind="group"):
    """Its methods exchange small values outside autograd. The layers use `collectives`."""

    def __init__(self, mesh: "DeviceMesh") -> None:
        self.mesh, self.process_group = mesh, mesh.get_group()
        self.size, self.rank = self.process_group.size(), self.process_group.rank()
        self.lock = _locks.setdefault(self.process_group, CallLock())
        self.rng = RngStreams(self.rank, self.size)
        self.current = ForwardPass()
        self.has_compiled_parts = False
        install_patches(Need.TENSOR_PARALLEL_MODEL)
        note_in_use(mesh)

    def _arguments(self) -> tuple[object, ...]:
        return (self.mesh,)

    def __deepcopy__(self, memo: object) -> "TensorParallelGroup":
        return self

    def end_pass(self) -> None:
        self.rng.use_common()
        self.current = ForwardPass()

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, of which each has as many."""
        data = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return self.exchange_tensor(data).tolist()

    def exchange_tensor(self, data: Tensor) -> Tensor:
        """Every rank's copy of a CPU vector, one a row."""
        is_on_host = "gloo" in dist.get_backend(self.process_group)
        device = "cpu" if is_on_host else get_accelerator().current_device_name()
        joined = gather_last_dim(data.to(device), [len(data)] * self.size, self.process_group)
        return joined.cpu().view(self.size, -1)

    def exchange_objects(self, value: Value) -> list[Value]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.process_group)
        return cast(list[Value], values)

    def broadcast(self, x: Tensor) -> Tensor:
        """A copy of the first rank's `x`."""
        values = x.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(values, group=self.process_group, group_src=0)
        return values
