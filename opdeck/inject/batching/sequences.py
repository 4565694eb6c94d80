"""A request while it is served."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from .pages import PageTable
from .requests import Request
from .sampling import Sampler


class OwnCache(Protocol):
    """Takes one sequence from token to token as `generate` does, on a cache of its own."""

    def next_logits(self, ids: Tensor) -> Tensor:
        """`[1, vocabulary]`. The first call computes the whole prompt."""

    def close(self) -> None: ...


@dataclass(eq=False)
class Sequence:
    ticket: int
    request: Request
    tokens: list[int]  # the prompt's, and then the new ones
    most_tokens: int
    seed: int
    table: PageTable
    sampler: Sampler | None = None  # set when its prefill begins
    computed: int = 0  # so many of its tokens are in its pages
    cached: int = 0  # those of its prompt that were there already
    is_decoding: bool = False
    state: list[Tensor] | None = None  # a hybrid model's state after those tokens
    own_cache: OwnCache | None = None  # with one, its pages only account for its memory

    @property
    def page_indices(self) -> list[int]:
        return [page.index for page in self.table.pages]
