"""The process group over which one replica of a model is sharded."""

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
    """State that the layers share during one forward pass. The call lock protects it."""

    # The inputs whose backward all-reduce columns share. By id: the tensor, its version, the copy.
    copied: dict[int, tuple[Tensor, int, Tensor]] = field(default_factory=dict)
    positions: Sequence[int] | None = None  # each rank's count, inside a sequence-parallel block
    last_positions: Sequence[int] | None = None  # the same, kept from one such block to the next
    scatters: bool = False  # whether a row reduce-scatters in the place of its all-reduce
    keeps_logits_sharded: bool = False
    is_in_layer: bool = False  # between the two hooks of a `StandaloneLayer`


class TensorParallelGroup(TensorParallelPart, kind="group"):
    """A replica's process group, with the state that its layers share.

    Its methods exchange small values outside autograd. The layers use `collectives` instead.
    """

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
        self.rng.use_shared()
        self.current = ForwardPass()

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """All-gathers a list of integers, which must have the same length on every rank."""
        data = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return self.exchange_tensor(data).tolist()

    def exchange_tensor(self, data: Tensor) -> Tensor:
        """All-gathers a CPU vector into a matrix with one row for each rank."""
        is_on_host = "gloo" in dist.get_backend(self.process_group)
        device = "cpu" if is_on_host else get_accelerator().current_device_name()
        joined = gather_last_dim(data.to(device), [len(data)] * self.size, self.process_group)
        return joined.cpu().view(self.size, -1)

    def exchange_objects(self, value: Value) -> list[Value]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.process_group)
        return cast(list[Value], values)

    def broadcast(self, x: Tensor) -> Tensor:
        """A copy of rank 0's `x`."""
        values = x.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(values, group=self.process_group, group_src=0)
        return values
