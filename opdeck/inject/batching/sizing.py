"""Fills in a batcher's limits, from the model and its device's free memory."""

from dataclasses import dataclass

import torch

from opdeck.accelerator.selection import accelerator_for
from opdeck.parallel.ranks.group import TensorParallelGroup

from .requests import Limits

# A CPU's step is bound by arithmetic long before a GPU's is.
_BATCH_ON_CPU, _BATCH_ON_DEVICE = 32, 128
_CHUNK_ON_CPU, _CHUNK_ON_DEVICE = 256, 2048
_MOST_STATES = 256
USUAL_SHARE = 0.5  # of the free memory


@dataclass(frozen=True)
class Sizes:
    """A batcher's limits, with none left open."""

    max_batch: int
    context: int
    chunk_tokens: int
    page_tokens: int
    pages: int  # for sequences
    most_idle_pages: int
    most_states: int  # that a hybrid keeps for its cached prefixes

    @property
    def padding_pages(self) -> int:
        """The pages for a batch's padding rows. They come first, and have a slot for each row."""
        return -(-self.max_batch // self.page_tokens)

    @property
    def all_pages(self) -> int:
        return self.padding_pages + self.pages

    @property
    def pages_in_context(self) -> int:
        return -(-self.context // self.page_tokens)

    @property
    def limits(self) -> Limits:
        tokens = self.pages * self.page_tokens
        return Limits(self.max_batch, self.context, tokens, self.chunk_tokens, self.page_tokens)


def usual_batch(device: torch.device) -> int:
    return _BATCH_ON_CPU if device.type == "cpu" else _BATCH_ON_DEVICE


def memory_budget(
    device: torch.device, group: TensorParallelGroup | None, share: float = USUAL_SHARE
) -> int:
    """That share of the free memory. CPU ranks divide it, and all ranks take the smallest."""
    accelerator = accelerator_for(device.type)
    assert accelerator is not None
    budget = int(accelerator.available_memory(device.index) * share)
    if group is None:
        return budget
    return min(group.exchange([budget]))[0] // (group.size if device.type == "cpu" else 1)


def choose_sizes(
    limits: Limits,
    device: torch.device,
    budget: int,
    *,
    positions: int,
    token_bytes: int,
    state_bytes: int,
) -> Sizes:
    """`positions` is the model's own context, and the bytes are those of one sequence."""
    size, context = limits.page_tokens, limits.context or positions
    states = max(budget // 4 // max(state_bytes, 1), 1)
    max_batch = limits.max_batch or min(usual_batch(device), states)
    most_states = min(states, _MOST_STATES)
    budget = max(budget - (min(max_batch, states) + most_states) * state_bytes, 0)
    page_bytes = max(token_bytes * size, 1)
    if limits.cache_tokens is not None:
        pages = most_idle = -(-limits.cache_tokens // size)
    else:
        pages = min(max_batch * -(-context // size), max(budget // page_bytes, 1))
        most_idle = min(pages, budget // 4 // page_bytes)
    if limits.context is not None and context > pages * size:
        holder = "the cache has" if limits.cache_tokens else "half of the free memory has room for"
        raise ValueError(f"a context of {context} tokens is more than {holder}: {pages * size}")
    chunk = limits.chunk_tokens or (_CHUNK_ON_CPU if device.type == "cpu" else _CHUNK_ON_DEVICE)
    context = min(context, pages * size)
    return Sizes(max_batch, context, chunk, size, pages, most_idle, most_states)
