"""Reads release 47f9230's state dicts of trainable embedding tables and of their optimizers."""

from collections.abc import Container

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from opdeck._utils.tensors import is_dtensor


def with_tables_listed(
    saved: StateDict, optimizer: Optimizer, tables: Container[Tensor]
) -> StateDict:
    """Adds the tables to the saved parameter groups that lack them.

    Tables did not require gradients in that release, so a filter on `requires_grad` left them out.
    """
    groups = list(saved["param_groups"])
    for number, (group, listed) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
        parameters, keys = group["params"], list(listed["params"])
        places = [place for place, parameter in enumerate(parameters) if parameter in tables]
        if places and len(keys) + len(places) == len(parameters):
            for place in places:
                keys.insert(place, object())  # a key that no state has
            groups[number] = {**listed, "params": keys}
            groups[number].pop("param_names", None)  # the optimizer keeps its own
    return {**saved, "param_groups": groups}


def rows_of_dtensor(key: str, stored: Tensor, rank: int, own: Tensor) -> Tensor | None:
    """A table that was sharded by row was stored as a DTensor. None for any other entry."""
    if not is_dtensor(stored):
        return None
    if list(stored.device_mesh.get_coordinate() or ()) != [rank] or (
        stored.to_local().shape != own.shape
    ):
        raise ValueError(f"{key} is the shard of another rank or placement")
    return stored.to_local()
