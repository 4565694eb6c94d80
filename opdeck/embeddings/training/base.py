"""What whole, cached and sharded tables have in common."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from opdeck._utils.pickles import Versioned
from opdeck._utils.torch_internals import active_ddp_module

from .optimizer import RowOptimizer
from .patches import require_distributed_state_patches

REPLICAS_DRIFT = (
    "each rank would update its own replica of the tables: use optimizer=None or "
    "ShardedTrainableEmbeddingBags, or freeze them with requires_grad_(False)"
)


class TrainableModule(Versioned, nn.Module):
    optimizer: RowOptimizer | None
    """Holds the fused optimizer's settings, for schedulers. It is None without an optimizer."""
    updates: nn.Parameter
    """An empty parameter that represents the tables in autograd's graph. No state dict has it."""

    _PICKLE_VERSION = 2
    _IS_REPLICATED: ClassVar[bool] = True  # each rank has all the rows

    def _refuse_steps(self, reason: str, owner: nn.Module) -> None:
        """For as long as `owner` lives, a backward pass raises in place of a step."""
        raise NotImplementedError

    def _fqn_modifiers(self) -> dict[str, str]:
        """`get_model_state_dict` and `set_model_state_dict` call this on every module."""
        require_distributed_state_patches()
        return {}


def refuse_replicas() -> None:
    """DistributedDataParallel averages gradients, and cannot average steps."""
    if (ddp := active_ddp_module()) and ddp.process_group.size() > 1:
        raise RuntimeError(f"under DistributedDataParallel, {REPLICAS_DRIFT}")


def outside_graphs(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.compiler.disable`, but only while compiling, since calling it imports Dynamo."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
