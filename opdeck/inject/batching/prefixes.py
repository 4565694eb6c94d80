"""Prefix caching and chunked prefill: skips a prompt's cached tokens, and splits the rest."""

from typing import cast

from torch import Tensor

from .pages import PagePool
from .passes import PagedPasses
from .sequences import Sequence


class Prefixes:
    """Finds and publishes the cached prefixes of a batcher's sequences.

    Keys and values serve any prefix of their tokens. A hybrid model's state is valid only after one
    particular token, so it is saved at the page ends where a later prompt is likely to diverge: the
    last one of a prompt or chunk, and where two prompts have diverged before.
    """

    def __init__(self, passes: PagedPasses, pool: PagePool) -> None:
        self._passes, self._pool, self._size = passes, pool, pool.size
        self._has_state = bool(passes.layout.initial_state)
        self._can_resume = passes.layout.can_resume

    def next_chunk(self, sequence: Sequence) -> int:
        """Skips what is known, and gives the end of the next tokens to compute.

        It is asked before each chunk, so prompts that come at once compute a shared prefix once.
        """
        length, size = len(sequence.tokens), self._size
        if not self._can_resume:
            return length
        before, divergence = sequence.computed, 0
        if len(sequence.table.pages) == sequence.table.published:
            divergence = self._skip(sequence, sequence.tokens[:-1])  # the last one gives the logits
        if length == len(sequence.request.prompt):
            earlier = sequence.cached if before else 0  # it may have been preempted since
            sequence.cached = earlier + sequence.computed - before
        chunk_end = sequence.computed + self._passes.sizes.chunk_tokens
        ends = [length, chunk_end, chunk_end // size * size]
        if self._has_state:  # a chunk must end wherever the state is worth saving
            ends += divergence, (length - 1) // size * size
        return min(end for end in ends if end > sequence.computed)

    def _skip(self, sequence: Sequence, tokens: list[int]) -> int:
        """Skips the cached tokens. Returns the length at which they diverge from the tree."""
        table = sequence.table
        known = table.known_pages(tokens)
        divergence = (table.published + len(known)) * self._size
        while self._has_state and known and known[-1] not in self._pool.states:
            known.pop()
        table.adopt(known)
        sequence.computed = table.published * self._size
        if self._has_state and known:
            self._pool.keep_state(known[-1], state := self._pool.states[known[-1]])
            sequence.state = [tensor.clone() for tensor in cast(list[Tensor], state)]
        if not self._has_state and self._pool.available:
            closest, count = table.closest_page(tokens)
            if closest is not None and count:
                table.grow(sequence.computed + count)
                self._passes.copy_page(closest.index, table.pages[-1].index)
                sequence.computed += count
        return divergence

    def add(self, sequence: Sequence) -> None:
        """Publishes the full pages that the sequence has computed."""
        if not self._can_resume:
            return
        sequence.table.publish(sequence.tokens, sequence.computed)
        is_at_page_end = sequence.computed % self._size == 0
        if self._has_state and is_at_page_end and not sequence.is_decoding:
            state = [tensor.clone() for tensor in sequence.state or ()]
            self._pool.keep_state(sequence.table.last_published, state)

    def add_rest(self, sequence: Sequence) -> None:
        """Publishes the partly filled last page too, just before the pages are released."""
        if self._can_resume and not self._has_state:
            sequence.table.publish(sequence.tokens, sequence.computed, partly_filled=True)
