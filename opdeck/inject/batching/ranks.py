"""Keeps the batchers on a tensor-parallel model's ranks in lockstep."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from opdeck.parallel.agreement.failures import Lockstep
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.runtime.model_scope import ModelScope
from opdeck.parallel.shards.state import group_of

_FAILED = -1


class Ranks:
    """Every rank must make the same calls of these methods, but for `on_shards`.

    This base class is for a model that is not sharded, and does nothing.
    """

    def in_call(self, values: Mapping[str, object]) -> AbstractContextManager[None]:
        """Goes around all other calls, locks other threads out and compares `values`."""
        return nullcontext()

    def on_shards(self) -> AbstractContextManager[None]:
        """Goes around the model's code and its graphs' guard, which see it as in `generate`."""
        return nullcontext()

    def together(self, *, has_collectives: bool = True) -> AbstractContextManager[None]:
        """If one rank raises in this block, all do."""
        return nullcontext()

    def all(self, is_so: bool) -> bool:
        """Whether that is true on every rank."""
        return is_so

    def max(self, *numbers: int) -> Sequence[int]:
        """The maximum of each number over the ranks."""
        return numbers

    def from_first_rank(self, results: list[int | Exception]) -> list[int | Exception]:
        """The first rank's numbers, none of them negative, or an error where any rank has one."""
        return results


class _SeveralRanks(Ranks):
    def __init__(self, model: nn.Module, group: TensorParallelGroup, device: torch.device) -> None:
        self._group, self._scope = group, ModelScope(model, "generate", None, group)
        self._lockstep = Lockstep(group.process_group, device)

    @contextlib.contextmanager
    def in_call(self, values: Mapping[str, object]) -> Iterator[None]:
        self._lockstep.refuse_if_parted()
        with self._scope.agreeing_on(values), self.together(has_collectives=False):
            yield

    def on_shards(self) -> AbstractContextManager[None]:
        return self._scope.as_in_its_method()

    def together(self, *, has_collectives: bool = True) -> AbstractContextManager[None]:
        return self._lockstep.together(has_collectives=has_collectives)

    def all(self, is_so: bool) -> bool:
        return [0] not in self._group.exchange([is_so])

    def max(self, *numbers: int) -> Sequence[int]:
        return [max(each) for each in zip(*self._group.exchange(numbers), strict=True)]

    def from_first_rank(self, results: list[int | Exception]) -> list[int | Exception]:
        own = [_FAILED if isinstance(result, Exception) else result for result in results]
        agreed: list[int | Exception] = []
        for result, *numbers in zip(results, *self._group.exchange(own), strict=True):
            if _FAILED in numbers:
                error = result if isinstance(result, Exception) else None
                agreed.append(next(filter(None, self._lockstep.errors_of_all(error))))
            else:
                agreed.append(numbers[0])
        return agreed


def ranks_of(model: nn.Module, device: torch.device) -> Ranks:
    group = group_of(model)
    return Ranks() if group is None else _SeveralRanks(model, group, device)
