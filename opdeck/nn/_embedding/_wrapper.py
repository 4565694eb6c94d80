"""What spread and cached tables share: an inner module that torch's tools must not see."""

from typing import Any

from torch import Tensor, nn

from ._trainable import TrainableEmbeddingBags


class Wrapper(nn.Module):
    """Its state dict is that of the whole tables. It stays on its device, and in its dtype."""

    _inner: TrainableEmbeddingBags

    def __init__(self, inner: TrainableEmbeddingBags) -> None:
        super().__init__()
        vars(self)["_inner"], self.optimizer = inner, inner.optimizer
        self.updates = inner.updates

    def _entries(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _targets(self) -> dict[str, Tensor]:
        return self._entries()

    def _loaded(self) -> None:
        pass

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self._entries().items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        entries = self._targets()
        self._inner._check_state(state, prefix, entries)
        if missing := [prefix + key for key in entries if prefix + key not in state]:
            if len(missing) < len(entries):
                raise ValueError(f"the tables' state lacks {', '.join(missing)}")
            return rest[2].extend(missing)
        for key, own in entries.items():
            self._copy(key, own, state[prefix + key].detach())
        return self._loaded()

    def _copy(self, key: str, own: Tensor, source: Tensor) -> None:
        own.copy_(source)
