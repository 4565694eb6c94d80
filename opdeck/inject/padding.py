"""Lets an encoder skip its padding, if a trial shows that later code ignores those tokens."""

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
    """The tokens to compute: the real ones, and each sequence's first, which a classifier reads."""

    rows: Tensor  # their indices in the flattened batch
    sources: Tensor  # for each position of the batch, the row that fills it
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


class Consumer(NamedTuple):
    """The model that is calling an encoder, and that alone sees the encoder's output.

    `run(model, input_ids, attention_mask)` returns everything that the caller will get.
    """

    model: nn.Module
    encoder: nn.Module
    run: Callable[[nn.Module, Tensor, Tensor], Tensor]
    check: "PaddingCheck | None"  # None if the encoder's own check must be used


_consumer: ContextVar[Consumer | None] = ContextVar("consumer", default=None)


@contextlib.contextmanager
def consumed_by(consumer: Consumer | None) -> Iterator[None]:
    """Tell the encoder, for the duration of the block, who consumes its output."""
    token = _consumer.set(consumer)
    try:
        yield
    finally:
        _consumer.reset(token)


class PaddingCheck:
    """Caches whether a consumer runs only library code, and ignores the padding's values."""

    def __init__(self) -> None:
        self._check: GuardedCheck | None = None

    def passes(self, consumer: Consumer, vocab_size: int) -> bool:
        check = self._check
        if check is None or not check.guard.holds(consumer.model):
            if not _can_be_tried(consumer.model):
                return False
            experiment = functools.partial(_ignores_padding, consumer, vocab_size)
            check = self._check = GuardedCheck(experiment, consumer.model)
        return check.passed


def _can_be_tried(model: nn.Module) -> bool:
    """A trial must draw no random number, compile nothing and call no other rank."""
    modules = model.modules()
    return not (any(m.training or m._compiled_call_impl for m in modules) or group_of(model))


def _ignores_padding(consumer: Consumer, vocab_size: int, recording: Recording) -> bool:
    mask = torch.tensor([[1, 0, 0, 1, 0]])
    first = torch.full_like(mask, vocab_size // 2)
    second = first.where(mask.bool(), vocab_size // 3)
    with consumed_by(None), recording():
        results = [consumer.run(consumer.model, ids, mask) for ids in (first, second)]
    return torch.equal(*results)


def unpadded_tokens(
    encoder: nn.Module, check: PaddingCheck, is_real: Tensor, vocab_size: int
) -> Unpadded | None:
    """The tokens to compute, or None if there is too little padding or something may read it."""
    consumer = _consumer.get()
    if consumer is None or consumer.encoder is not encoder:
        return None
    skipped = is_real[:, 1:].numel() - int(is_real[:, 1:].sum())
    if skipped < max(_LEAST_SKIPPED, _LEAST_SKIPPED_SHARE * is_real.numel()):
        return None
    return Unpadded.of(is_real) if (consumer.check or check).passes(consumer, vocab_size) else None
