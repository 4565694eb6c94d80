"""Fits trainable tables to `torch.distributed.checkpoint.state_dict`, which has no hooks."""

from torch import Tensor, nn

from opdeck._utils.import_hook import when_imported
from opdeck._utils.torch_internals import before_gathering_state, before_setting_state
from opdeck.embeddings.training.base import TrainableModule
from opdeck.embeddings.training.table_shard import TableShard


def watch_distributed_state() -> None:
    when_imported("torch.distributed.checkpoint.state_dict", _wrap)


def _wrap() -> None:
    before_gathering_state(_with_full_tables)
    before_setting_state(_unsaved_parameters)


def _with_full_tables(state: dict[str, object], is_for_cpu: bool) -> dict[str, object]:
    """`full_state_dict=True` gathers only torch's own kinds of shard."""

    def gathered(shard: TableShard) -> Tensor:
        whole = shard.full_tensor()
        return whole.cpu() if is_for_cpu else whole  # a device may hold just one table at a time

    return {k: gathered(v) if isinstance(v, TableShard) else v for k, v in state.items()}


def _unsaved_parameters(model: nn.Module) -> list[Tensor]:
    """For a model under DDP or `torch.compile`, torch wants a key for every parameter."""
    return [module.updates for module in model.modules() if isinstance(module, TrainableModule)]
