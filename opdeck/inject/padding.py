"""Lets an encoder skip its padding, where what reads its output is shown not to look there."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.parallel.shards.state import group_of

_LEAST_SKIPPED, _LEAST_SKIPPED_SHARE = 16, 1 / 8


class Unpadded(NamedTuple):
    """A batch's real tokens, and each sequence's first, which a classifier reads even if a pad."""

    rows: Tensor  # their places in the flat batch
    sources: Tensor  # for each place, which of them it takes its values from
    mask: Tensor

    @classmethod
    def of(cls, is_real: Tensor) -> "Unpadded":
        is_kept = is_real.clone()
        is_kept[:, 0] = True
        mask = is_real[:, None, None, :] & is_kept[:, None, :, None]
        is_kept = is_kept.flatten()
        return cls(is_kept.nonzero()[:, 0], is_kept.cumsum(0) - 1, mask)

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.rows)

    def unpack(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources).unflatten(0, (len(self.mask), -1))


class Reader(NamedTuple):
    """The model around an encoder whose call is under way. `run` gives all that leaves it."""

    model: nn.Module
    encoder: nn.Module
    run: Callable[[nn.Module, Tensor, Tensor], Tensor]
    check: "PaddingCheck | None"  # its own, if it can keep one


_reader: ContextVar[Reader | None] = ContextVar("reader", default=None)


@contextlib.contextmanager
def reading(reader: Reader | None) -> Iterator[None]:
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


class PaddingCheck:
    """Whether a reader runs only the libraries' code, and gives the same whatever the pads hold."""

    def __init__(self) -> None:
        self._verdict: GuardedCheck | None = None

    def passes(self, reader: Reader, words: int) -> bool:
        verdict = self._verdict
        if verdict is None or not verdict.guard.holds(reader.model):
            if not _can_be_tried(reader.model):
                return False
            experiment = functools.partial(_ignores_padding, reader, words)
            verdict = self._verdict = GuardedCheck(experiment, reader.model)
        return verdict.passed


def _can_be_tried(model: nn.Module) -> bool:
    """A trial must draw no random number, compile nothing and call no other rank."""
    modules = model.modules()
    return not (any(m.training or m._compiled_call_impl for m in modules) or group_of(model))


def _ignores_padding(reader: Reader, words: int, recording: Recording) -> bool:
    mask = torch.tensor([[1, 0, 0, 1, 0]])
    first = torch.full_like(mask, words // 2)
    second = first.where(mask.bool(), words // 3)
    with reading(None), recording():
        results = [reader.run(reader.model, ids, mask) for ids in (first, second)]
    return torch.equal(*results)


def skipping(
    encoder: nn.Module, check: PaddingCheck, is_real: Tensor, words: int
) -> Unpadded | None:
    """The tokens to compute, if enough of the others are there and nothing can see them.

    `words` is the size of the encoder's vocabulary.
    """
    reader = _reader.get()
    if reader is None or reader.encoder is not encoder:
        return None
    skipped = is_real[:, 1:].numel() - int(is_real[:, 1:].sum())
    if skipped < max(_LEAST_SKIPPED, _LEAST_SKIPPED_SHARE * is_real.numel()):
        return None
    return Unpadded.of(is_real) if (reader.check or check).passes(reader, words) else None
