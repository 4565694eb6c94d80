"""Fits trainable tables to `torch.distributed.checkpoint.state_dict`, which has no hooks."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from opdeck.embeddings.training.base import TrainableModule
from opdeck.embeddings.training.table_shard import TableShard

_Result = TypeVar("_Result")


class _StateDictInfo(Protocol):
    fqn_param_mapping: Mapping[Tensor, set[str]]


def gather_state_dict(
    stock: Callable[..., _Result], state: Mapping[str, Tensor], *args: Any, **kwargs: Any
) -> _Result:
    """`full_state_dict=True` gathers only torch's own kinds of shard."""

    def gathered(shard: TableShard) -> Tensor:
        whole = shard.full_tensor()  # a device may hold just one table at a time
        return whole.cpu() if kwargs.get("cpu_offload") else whole

    state = {k: gathered(v) if isinstance(v, TableShard) else v for k, v in state.items()}
    return stock(state, *args, **kwargs)


def load_model_state_dict(
    stock: Callable[..., _Result],
    model: nn.Module,
    state: dict[str, Tensor],
    info: _StateDictInfo,
    *args: Any,
    **kwargs: Any,
) -> _Result:
    """For a model under DDP or `torch.compile`, torch wants a key for every parameter."""
    unsaved = [each.updates for each in model.modules() if isinstance(each, TrainableModule)]
    if state and unsaved:
        state = copy.copy(state)
        for parameter in unsaved:
            state.update(dict.fromkeys(info.fqn_param_mapping[parameter], parameter.detach()))
    return stock(model, state, info, *args, **kwargs)
