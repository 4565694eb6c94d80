"""Replacements in DeepSpeed's runtime, for what an accelerator alone cannot change."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from torch import Tensor
from torch import distributed as dist

from opdeck.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedLion

from .accelerator import ADAPTER
from .extensions.shared_memory import sum_

if TYPE_CHECKING:
    from deepspeed.comm import ReduceOp
    from deepspeed.comm.torch import TorchBackend


def add_supported_optimizers(module: ModuleType, name: str) -> None:
    """ZeRO steps flat partitions. LAMB is left out, since it needs whole tensors."""
    getattr(module, name).extend((FusedAdam, FusedAdamW, FusedLion, FusedAdagrad))


def rebind_memory_figure(module: ModuleType, name: str) -> None:
    """Replaces a bound method of the accelerator that was current when DeepSpeed was imported."""
    setattr(module, name, getattr(ADAPTER, name.removeprefix("torch_")))


def all_reduce_in_group(
    original: Callable[..., object],
    backend: "TorchBackend",
    tensor: Tensor,
    op: "ReduceOp",
    group: dist.ProcessGroup | None = None,
) -> object:
    """DeepSpeed tells its shared-memory operator neither the group nor the reduction."""
    if not tensor.is_cpu:
        return original(backend, tensor, op, group)
    if backend._reduce_op(op) == dist.ReduceOp.SUM:
        return sum_(tensor, group)
    return dist.all_reduce(tensor, backend._reduce_op(op), group)


def flat_all_gather(
    original: Callable[..., dist.Work],
    input_tensor: Tensor,
    output_tensor: Tensor,
    group: dist.ProcessGroup | None = None,
) -> dist.Work:
    """ZeRO++ gathers a column of scales into a flat buffer, which NCCL allows and gloo does not."""
    if output_tensor.dim() == 1 and input_tensor.dim() > 1:
        input_tensor = input_tensor.flatten()
    return original(input_tensor, output_tensor, group)
