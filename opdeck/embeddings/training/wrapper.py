"""What sharded and cached tables share: an inner module that torch's tools must not see."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor

from .base import TrainableModule
from .trainable import TrainableEmbeddingBags


class Wrapper(TrainableModule):
    """Its state dict is that of the whole tables. It stays on its device, and in its dtype.

    `updates` is its only parameter, and stands for the tables in autograd and in freezing.
    """

    _WHOLE: ClassVar[str]  # the attribute that has the whole tables' shapes and frozen tables
    _inner: TrainableEmbeddingBags
    _was_trained = True

    def __init__(self, inner: TrainableEmbeddingBags, whole: TrainableEmbeddingBags) -> None:
        super().__init__()
        vars(self).update({"_inner": inner, self._WHOLE: whole})
        self.optimizer, self.updates = inner.optimizer, inner.updates
        # The optimizer is the wrapped module's, for its schedulers, but must not keep that alive.
        assert self.optimizer
        self.optimizer.param_groups[0]["params"] = [self.updates]
        self._trains()

    def _trains(self) -> list[bool]:
        """For each of the whole tables. Freezing or unfreezing `updates` reaches them all."""
        whole = getattr(self, self._WHOLE)
        if self.updates.requires_grad != self._was_trained:
            whole.requires_grad_(self.updates.requires_grad)
        trains = [table.requires_grad for table in whole._tables()]
        if any(trains) != self._was_trained:
            self._was_trained = self.updates.requires_grad = any(trains)
        return trains

    def _refuse_steps(self, reason: str, owner: object) -> None:
        self._inner._refuse_steps(reason, owner)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """`set_model_state_dict` asks each module for its own, and hands over only those keys.

        Tools that copy a model's buffers between ranks or devices recurse, and find none.
        """
        if not recurse:
            for key, value in self._targets().items():
                yield f"{prefix}.{key}" if prefix else key, value

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells `get_model_state_dict` where the attributes behind the keys are."""
        return dict.fromkeys(("weights", "moments", "steps", "format"), self._WHOLE)

    def _entries(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _targets(self) -> dict[str, Tensor]:
        return self._entries()

    def _loaded(self) -> None:
        pass

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self._entries().items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        entries, (missing_keys, unexpected_keys) = self._targets(), rest[2:4]
        self._inner._check_state(state, prefix, entries)
        found = {key[len(prefix) :]: state[key] for key in state if key.startswith(prefix)}
        found.pop("updates", None)  # `set_model_state_dict` adds it
        unexpected_keys.extend(prefix + key for key in found if key not in entries)
        if not found.keys() & entries.keys():
            missing_keys.extend(prefix + key for key in entries)
            return
        copies = self._copies(entries, found)
        if missing := [prefix + key for key in copies if key not in found]:
            raise ValueError(f"the tables' state lacks {', '.join(missing)}")
        for own, source in copies.values():
            own.copy_(source.detach())
        self._loaded()

    def _copies(
        self, entries: Mapping[str, Tensor], found: Mapping[str, Tensor]
    ) -> dict[str, tuple[Tensor, Any]]:
        """For each key that is needed, what to fill and from what. It changes nothing."""
        return {key: (own, found.get(key)) for key, own in entries.items()}
