"""What an accelerator alone cannot change in DeepSpeed, which this module imports."""

import importlib
from typing import Any

from deepspeed import git_version_info
from deepspeed.runtime import utils
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from torch import Tensor

from opdeck.optim import FusedAdam, FusedAdamW

_all_gather = partition_parameters._dist_allgather_fn


def mend(accelerator: Any) -> None:
    for optimizer in (FusedAdam, FusedAdamW):
        if optimizer not in ZERO_SUPPORTED_OPTIMIZERS:
            ZERO_SUPPORTED_OPTIMIZERS.append(optimizer)
    utils.torch_memory_reserved = accelerator.memory_reserved
    utils.torch_max_memory_reserved = accelerator.max_memory_reserved
    partition_parameters._dist_allgather_fn = _flat_all_gather
    # On a CPU, joining a process group would compile an optional all-reduce.
    if not git_version_info.installed_ops.get("deepspeed_shm_comm"):
        # By its path: the attribute `deepspeed.comm.torch` is torch itself.
        collectives: Any = importlib.import_module("deepspeed.comm.torch")
        collectives.build_shm_op = lambda: None


def _flat_all_gather(input_tensor: Tensor, output_tensor: Tensor, group: Any = None) -> Any:
    """ZeRO++ gathers a column of scales into a flat buffer, which NCCL allows and gloo does not."""
    if output_tensor.dim() == 1 and input_tensor.dim() > 1:
        input_tensor = input_tensor.flatten()
    return _all_gather(input_tensor, output_tensor, group)
