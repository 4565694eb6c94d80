"""Converts earlier releases' pickles of embedding tables, which have no version.

The tables' own `__setstate__` calls this, since a pickle of a subclass names no class of ours.
"""

from opdeck._utils.pickles import State


class Plan(dict[str, object]):
    """Serving modules now pickle their plan as a dict of its fields."""

    def __setstate__(self, fields: State) -> None:
        self.update(fields)


def upgrade_trainable(state: State) -> None:
    """In 47f9230, `updates` alone said whether tables with an optimizer were frozen."""
    if state.pop("_is_one_shard", None) is not None and state["optimizer"] is not None:
        state["_modules"]["weights"].requires_grad_(state["_parameters"]["updates"].requires_grad)


def upgrade_sharded(state: State) -> None:
    """47f9230 pickled each rank's shards with their routes, and an optimizer for each module."""
    if (columns := state.pop("_columns", None)) is None:
        return
    for derived in ("_arrays", "_width", "_local_features", "_first_ranks", "_part_rows"):
        del state[derived]
    whole, optimizer = state.pop("_outline"), state["optimizer"]
    state.update(_whole=whole, _local=state.pop("_inner"), _ranks=len(columns), _was_trained=True)
    whole.optimizer = optimizer
    optimizer.param_groups[0]["params"] = [state["_parameters"]["updates"]]
