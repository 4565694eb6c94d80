"""Makes an optimizer over a model's parameters skip the tables that have a fused optimizer.

The optimizer's own hooks do the work, and the patch only registers them. torch's global step hook
would not do: a state may be loaded before the first step, and every other optimizer would pay for
it.
"""

import functools
from collections.abc import Callable, Hashable, Mapping

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from opdeck._migrations.table_states import with_tables_listed
from opdeck._utils.torch_internals import disable_dynamo
from opdeck.embeddings.training.optimizer import RowOptimizer
from opdeck.embeddings.training.table_watcher import fused_tables_among


@disable_dynamo  # as torch's is
def add_param_group(
    stock: Callable[..., None], optimizer: Optimizer, param_group: Mapping[str, object]
) -> None:
    stock(optimizer, param_group)
    if isinstance(optimizer, RowOptimizer):
        return
    if tables := fused_tables_among(optimizer.param_groups[-1]["params"]):
        optimizer.register_step_pre_hook(functools.partial(_before_step, tables))
        optimizer.register_state_dict_post_hook(functools.partial(_after_saving, tables))
        optimizer.register_load_state_dict_pre_hook(functools.partial(_before_loading, tables))


def _before_step(tables: set[Tensor], optimizer: Optimizer, *_: object) -> None:
    """A trainer or `get_state_dict` may fill a missing gradient with zeros, on which rows decay."""
    for table in tables:
        table.grad = None
        optimizer.state.pop(table, None)  # Adagrad makes it in advance


def _after_saving(tables: set[Tensor], optimizer: Optimizer, saved: StateDict) -> None:
    """`set_state_dict` wants an entry for every parameter that requires a gradient, or for none."""
    if saved["state"]:
        saved["state"].update({key: {} for key in _keys_of(tables, optimizer, saved)})


def _before_loading(tables: set[Tensor], optimizer: Optimizer, saved: StateDict) -> StateDict:
    saved = with_tables_listed(saved, optimizer, tables)
    keys = _keys_of(tables, optimizer, saved)
    return {**saved, "state": {key: own for key, own in saved["state"].items() if key not in keys}}


def _keys_of(tables: set[Tensor], optimizer: Optimizer, saved: StateDict) -> list[Hashable]:
    """The tables' keys in a state dict. torch itself refuses one whose groups do not fit."""
    return [
        key
        for group, listed in zip(optimizer.param_groups, saved["param_groups"], strict=False)
        for parameter, key in zip(group["params"], listed["params"], strict=False)
        if parameter in tables and len(group["params"]) == len(listed["params"])
    ]
