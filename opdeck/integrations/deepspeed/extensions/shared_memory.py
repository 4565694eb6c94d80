"""DeepSpeed's `deepspeed_shm_comm` extension, whose functions are operators of torch's."""

import torch
from torch import Tensor

from opdeck._utils.patching import Feature, require_feature
from opdeck.ops.all_reduce import all_reduce_sum

__all__ = ["initialize", "vector_kernel_level"]

_library = torch.library.Library("deepspeed", "FRAGMENT")


def initialize(size: int, rank: int) -> None:
    """Registers the operators. The ranks set up their shared memory at the first all-reduce."""
    if not hasattr(torch.ops.deepspeed, "inference_all_reduce_"):
        _library.define("inference_all_reduce(Tensor self) -> Tensor")
        _library.define("inference_all_reduce_(Tensor(a!) self) -> Tensor(a!)")
        _library.impl("inference_all_reduce", all_reduce_sum, "CPU")
        _library.impl("inference_all_reduce_", _sum_over_all_ranks_, "CPU")


def _sum_over_all_ranks_(tensor: Tensor) -> Tensor:
    # Unpatched, DeepSpeed calls this for any group and any reduction.
    require_feature(Feature.INFERENCE_ALL_REDUCE)
    return sum_(tensor)


def sum_(tensor: Tensor, group: torch.distributed.ProcessGroup | None = None) -> Tensor:
    tensor.detach().copy_(all_reduce_sum(tensor.detach(), group))
    return tensor


def vector_kernel_level() -> int:
    """DeepSpeed's level at which all three float types are summed."""
    return 2
