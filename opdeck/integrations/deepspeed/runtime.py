"""What an accelerator alone cannot change in DeepSpeed, which this module imports."""

import importlib
from typing import Any

from deepspeed.runtime import utils
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from torch import Tensor
from torch import distributed as dist

from opdeck.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedLion

from .extensions.shared_memory import sum_

_all_gather = partition_parameters._dist_allgather_fn
# By its path: the attribute `deepspeed.comm.torch` is torch itself.
_Backend: Any = importlib.import_module("deepspeed.comm.torch").TorchBackend
_inference_all_reduce = _Backend.inference_all_reduce


def mend(accelerator: Any) -> None:
    for optimizer in (FusedAdam, FusedAdamW, FusedLion, FusedAdagrad):  # LAMB needs whole tensors
        if optimizer not in ZERO_SUPPORTED_OPTIMIZERS:
            ZERO_SUPPORTED_OPTIMIZERS.append(optimizer)
    utils.torch_memory_reserved = accelerator.memory_reserved
    utils.torch_max_memory_reserved = accelerator.max_memory_reserved
    partition_parameters._dist_allgather_fn = _flat_all_gather
    _Backend.inference_all_reduce = _all_reduce_in_group


def _all_reduce_in_group(self: Any, tensor: Tensor, op: Any, group: Any = None) -> Any:
    """DeepSpeed tells its shared-memory operator neither the group nor the reduction."""
    if not tensor.is_cpu:
        return _inference_all_reduce(self, tensor, op, group)
    if self._reduce_op(op) == dist.ReduceOp.SUM:
        return sum_(tensor, group)
    return dist.all_reduce(tensor, self._reduce_op(op), group)


def _flat_all_gather(input_tensor: Tensor, output_tensor: Tensor, group: Any = None) -> Any:
    """ZeRO++ gathers a column of scales into a flat buffer, which NCCL allows and gloo does not."""
    if output_tensor.dim() == 1 and input_tensor.dim() > 1:
        input_tensor = input_tensor.flatten()
    return _all_gather(input_tensor, output_tensor, group)
