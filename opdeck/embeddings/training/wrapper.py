"""The base of sharded and cached tables, which each update a local subset of the rows."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from opdeck.embeddings.plan import Plan

from .base import TrainableModule
from .trainable import TrainableEmbeddingBags


class TableWrapper(TrainableModule):
    """Its state dict is that of the whole tables. It cannot be moved or cast.

    `updates` is its only parameter, and represents the tables in autograd and in freezing.
    """

    # Neither is a submodule, or torch's tools would move, broadcast and save them.
    _whole: TrainableEmbeddingBags  # has every table's shape, and says which are frozen
    _local: TrainableEmbeddingBags  # the rows that this rank or this cache updates

    def __init__(self, whole: TrainableEmbeddingBags, local: TrainableEmbeddingBags) -> None:
        super().__init__()
        object.__setattr__(self, "_whole", whole)
        object.__setattr__(self, "_local", local)
        self.optimizer, self.updates = local.optimizer, local.updates
        # The optimizer is the wrapped module's, for its schedulers, but must not keep that alive.
        assert self.optimizer
        self.optimizer.param_groups[0]["params"] = [self.updates]
        self._was_trained = True
        self._trains()

    @property
    def _plan(self) -> Plan:
        return self._whole._plan

    def _trains(self) -> list[bool]:
        """Whether each table is trained. Freezing or unfreezing `updates` applies to them all."""
        if self.updates.requires_grad != self._was_trained:
            self._whole.requires_grad_(self.updates.requires_grad)
        trains = [table.requires_grad for table in self._whole._tables()]
        if any(trains) != self._was_trained:
            self._was_trained = self.updates.requires_grad = any(trains)
        return trains

    def _refuse_steps(self, reason: str, owner: nn.Module) -> None:
        self._local._refuse_steps(reason, owner)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """`set_model_state_dict` asks each module for its own, and hands over only those keys.

        Tools that copy a model's buffers between ranks or devices recurse, and find none.
        """
        if not recurse:
            for key, value in self._entries_to_load().items():
                yield f"{prefix}.{key}" if prefix else key, value

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells `get_model_state_dict` where the attributes behind the keys are."""
        keys = ("weights", "moments", "steps", "format")
        return super()._fqn_modifiers() | dict.fromkeys(keys, "_whole")

    def _entries_to_save(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _entries_to_load(self) -> dict[str, Tensor]:
        return self._entries_to_save()

    def _load_entries(
        self, entries: Mapping[str, Tensor], stored: Mapping[str, Tensor], prefix: str
    ) -> None:
        """Fills all the entries, or raises and fills none."""
        raise NotImplementedError

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + key: value for key, value in self._entries_to_save().items()})

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        _, _, missing_keys, unexpected_keys, _ = rest
        entries = self._entries_to_load()
        self._local._check_state(state, prefix, entries)
        stored = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        stored.pop("updates", None)  # `set_model_state_dict` adds it
        unexpected_keys.extend(prefix + key for key in stored if key not in entries)
        if stored.keys() & entries.keys():
            self._load_entries(entries, stored, prefix)
        else:
            missing_keys.extend(prefix + key for key in entries)


def fill_all(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor], prefix: str) -> None:
    if missing := [prefix + key for key in targets if key not in sources]:
        raise ValueError(f"the tables' state lacks {', '.join(missing)}")
    for key, target in targets.items():
        target.copy_(sources[key].detach())
