"""What a batcher needs from a model's library."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from opdeck.graphs.cache import GraphCache
from opdeck.parallel.ranks.group import TensorParallelGroup

from .paged_kv import Inputs, LayerPages
from .ranks import Ranks
from .requests import Request
from .sampling import Rules
from .sequences import OwnCache


class Layout(Protocol):
    """How a model's cache goes into pages, as a trial has found."""

    longest: int  # a sequence of so many tokens, or more, needs a cache of its own
    can_resume: bool  # whether several tokens can follow those in a cache
    initial_state: list[Tensor]  # a hybrid's, each `[1, ...]`

    def new_pages(self, pages: int, page_tokens: int) -> list[LayerPages]: ...

    def forward(
        self, model: nn.Module, inputs: Inputs, layers: list[LayerPages], state: list[Tensor]
    ) -> Tensor:
        """The logits after each sequence's last token. It updates the pages and the state."""


class Served(Protocol):
    """A model, with its adapters."""

    model: nn.Module
    device: torch.device
    vocabulary: int
    adapters: tuple[str, ...]
    group: TensorParallelGroup | None
    ranks: Ranks

    def running(self, adapter: str | None) -> AbstractContextManager[None]:
        """Goes around the model's code, which then has that adapter."""

    def graph_cache(self) -> GraphCache[Any]:
        """The graph cache for the model's present state."""

    def rules(self, request: Request, new_tokens: int) -> Rules:
        """How the request's tokens are chosen, and when it ends."""

    def own_cache(self, request: Request, tokens: list[int], new_tokens: int) -> OwnCache:
        """Serves a request that cannot use pages."""
