"""Embeds the waiting texts of all clients in padded batches, behind the batcher's interface."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck.inject.batching.requests import ContextError, Load
from opdeck.inject.padding import Consumer, PaddingCheck, consumed_by
from opdeck.integrations.sentence_transformers.recipe import Recipe

_MAX_BATCH_TOKENS = 4096  # with the padding; a longer text runs alone


class Embedding(NamedTuple):
    ticket: int
    vector: bytes = b""  # of little-endian float32
    error: Exception | None = None
    finish: str = "stop"


class Embedder:
    def __init__(self, encoder: nn.Module, recipe: Recipe, context: int, max_batch: int) -> None:
        self.context, self.max_batch = context, max_batch
        self._encoder, self._recipe = encoder, recipe
        self._device = next(encoder.parameters()).device
        self._consumer = Consumer(encoder, encoder, self._pooled, PaddingCheck())
        self._tickets = itertools.count()
        self._waiting: dict[int, Sequence[int]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def check(self, ids: Sequence[int]) -> None:
        if not ids:
            raise ValueError("an input has no tokens")
        if len(ids) > self.context:
            raise ContextError(f"an input has {len(ids)} tokens, and the context is {self.context}")

    def add(self, ids: Sequence[int]) -> int:
        self.check(ids)
        self._waiting[ticket := next(self._tickets)] = ids
        return ticket

    def cancel(self, ticket: int) -> None:
        self._waiting.pop(ticket, None)

    def load(self) -> Load:
        return Load(0, len(self._waiting), 0, 0, 0)  # nothing runs between two forward passes

    def step(self) -> list[Embedding]:
        tickets: list[int] = []
        longest = 0
        for ticket, ids in itertools.islice(self._waiting.items(), self.max_batch):
            longest = max(longest, len(ids))
            if tickets and longest * (len(tickets) + 1) > _MAX_BATCH_TOKENS:
                break
            tickets.append(ticket)
        return self._embed_batch({ticket: self._waiting.pop(ticket) for ticket in tickets})

    def embed(self, texts: Sequence[Sequence[int]]) -> Tensor:
        longest = max(map(len, texts))
        # The mask hides the padding, so any token serves.
        ids = torch.tensor([[*text, *[0] * (longest - len(text))] for text in texts])
        mask = torch.arange(longest) < torch.tensor([[len(text)] for text in texts])
        with consumed_by(self._consumer):
            pooled = self._pooled(self._encoder, ids, mask.long())
        return pooled.cpu()

    def _pooled(self, encoder: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
        ids, mask = ids.to(self._device), mask.to(self._device)
        return self._recipe.pool(encoder(input_ids=ids, attention_mask=mask)[0], mask)

    def _embed_batch(self, texts: dict[int, Sequence[int]]) -> list[Embedding]:
        try:
            vectors = self.embed(list(texts.values())).numpy().astype("<f4")
        except Exception as error:
            if len(texts) == 1:
                return [Embedding(ticket, error=error) for ticket in texts]
            # Retry one by one, so that only the text that causes the error fails.
            results = []
            for ticket, ids in texts.items():
                results += self._embed_batch({ticket: ids})
            return results
        pairs = zip(texts, vectors, strict=True)
        return [Embedding(ticket, vector.tobytes()) for ticket, vector in pairs]
