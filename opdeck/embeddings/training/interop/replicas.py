"""Tables that step themselves under DistributedDataParallel, which cannot average their steps."""

import functools
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from opdeck._utils.torch_internals import active_ddp_module
from opdeck.embeddings.training.table_watcher import tables_frozen

OWN_COPIES = (
    "each rank would update its own copy of the tables: use optimizer=None or "
    "ShardedTrainableEmbeddingBags, or freeze them with requires_grad_(False)"
)


def refuse_replicas() -> None:
    if (wrapper := active_ddp_module()) and wrapper.process_group.size() > 1:
        raise RuntimeError(f"under DistributedDataParallel, {OWN_COPIES}")


def watch_ddp() -> None:
    """On one rank the tables may train. DDP must not keep a dense gradient, nor wait for one."""
    kind: Any = DistributedDataParallel
    stock_init, stock_setstate = kind.__init__, kind.__setstate__

    @functools.wraps(stock_init)
    def __init__(self: object, module: nn.Module, *rest: Any, **named: Any) -> None:
        with tables_frozen(module):
            stock_init(self, module, *rest, **named)

    @functools.wraps(stock_setstate)
    def __setstate__(self: object, state: dict[str, Any]) -> None:
        with tables_frozen(state["_modules"]["module"]):
            stock_setstate(self, state)

    kind.__init__, kind.__setstate__ = __init__, __setstate__
