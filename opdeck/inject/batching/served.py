"""What a batcher needs from a model's library."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from opdeck.graphs.cache import GraphCache
from opdeck.parallel.ranks.group import TensorParallelGroup

from .heads import Inputs, LayerPages
from .requests import Request
from .sampling import Rules
from .sequences import OwnCache


class Layout(Protocol):
    """How a model's cache goes into pages, as a trial has found."""

    longest: int  # a sequence of so many tokens, or more, needs a cache of its own
    can_resume: bool  # whether several tokens can follow those in a cache
    fresh_state: list[Tensor]  # a hybrid's, each `[1, ...]`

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
    activate: Callable[[str | None], None]  # the adapter for the calls that follow

    def graph_cache(self) -> GraphCache[Any]:
        """That of the model as it is now."""

    def rules(self, request: Request, new_tokens: int) -> Rules: ...

    def own_cache(self, request: Request, tokens: list[int], new_tokens: int) -> OwnCache: ...
