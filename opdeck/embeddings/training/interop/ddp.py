"""Hides tables with a fused optimizer from DistributedDataParallel, so that it works on one rank.

DDP would allocate a dense gradient for each table, and wait for it. Its own list of parameters to
ignore is read only from the root module, which the tables cannot reach.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from opdeck.embeddings.training.table_watcher import tables_frozen


def initialize(
    stock: Callable[..., None],
    ddp: DistributedDataParallel,
    module: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    with tables_frozen(module):
        stock(ddp, module, *args, **kwargs)


def set_state(
    stock: Callable[..., None],
    ddp: DistributedDataParallel,
    state: Mapping[str, Mapping[str, nn.Module]],
) -> None:
    with tables_frozen(state["_modules"]["module"]):
        stock(ddp, state)
