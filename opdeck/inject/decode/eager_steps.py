"""What decoding needs from a model's library."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol

from torch import Tensor, nn

from opdeck.graphs.guards.check import Recording

from .decoder import DecodeRequest


class EagerSteps(Protocol):
    """How the model's library takes a batch from token to token, once its prompt is in a cache."""

    model: nn.Module
    # Whether a step's arguments follow from the last one's, by rules that a graph knows.
    is_predictable: bool
    runs_outside_code: bool  # to make them, which may also change the model

    @property
    def positions(self) -> float:
        """The most tokens that the model can hold."""

    def obstacle(self) -> str | None:
        """Why a step may do more than call torch, as far as its modules show."""

    def prepare(self, ids: Tensor, count: int) -> None:
        """Makes the arguments of the step for the last `count` of these tokens, once."""

    def take(self, recording: Recording = nullcontext) -> Tensor:
        """The logits of the prepared step, as [batch, count, vocabulary].

        What a graph would leave out runs within `recording()`.
        """

    def request(self, most_tokens: int) -> DecodeRequest | str:
        """The prepared step as a graph would take it, or why none can."""

    def next_request(
        self, ids: Tensor, count: int, length: int, recall: Callable[[], None]
    ) -> DecodeRequest | None:
        """Prepares a step while a graph has the cache's `length` tokens. None if it cannot go on.

        `recall` runs if they are needed.
        """

    def follow(self, logits: Tensor, length: int, recall: Callable[[], None]) -> None:
        """Notes a step that a graph has taken, and after which it has `length` tokens."""

    def reorder(self, rows: Tensor) -> None:
        """Row `i` of the cache becomes row `rows[i]`."""

    def drop_last(self, count: int) -> None:
        """Drops the last tokens from the cache."""

    def stop_waiting(self) -> bool:
        """Spares later steps the waits that their own code has. False if one must stay."""

    def checkpoint(self) -> Callable[[], None]:
        """The result takes the next step's token out of the cache again."""
