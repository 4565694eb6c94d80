"""What decoding needs from a model's library: its own, eager way to take a step."""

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
    runs_user_code: bool  # whether user code makes them, which may also change the model

    @property
    def positions(self) -> float:
        """The most tokens that the model can hold."""

    def obstacle(self) -> str | None:
        """Why the model can have no graph, as far as its modules show, such as a hook."""

    def prepare(self, ids: Tensor, count: int) -> None:
        """Makes the arguments of the step for the last `count` of these tokens, unless it has."""

    def take(self, recording: Recording = nullcontext) -> Tensor:
        """Runs the prepared step, and returns its logits as `[batch, count, vocabulary]`.

        The code that a graph would replace runs within `with recording():`.
        """

    def request(self, most_tokens: int) -> DecodeRequest | str:
        """The prepared step as a graph would take it, or why none can."""

    def next_request(
        self, ids: Tensor, count: int, length: int, recall: Callable[[], None]
    ) -> DecodeRequest | None:
        """Prepares a step while a graph holds the cache's `length` tokens.

        `recall` runs if the model's code needs those tokens. Returns None if the same decoder
        cannot take the step.
        """

    def follow(self, logits: Tensor, length: int, recall: Callable[[], None]) -> None:
        """Notes that a graph has taken a step, after which its cache holds `length` tokens."""

    def reorder(self, rows: Tensor) -> None:
        """Row `i` of the cache becomes row `rows[i]`."""

    def drop_last(self, count: int) -> None:
        """Drops the last `count` tokens from the cache."""

    def stop_waiting(self) -> bool:
        """Removes the synchronizations with the device from later steps. False if it cannot."""

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that removes the next step's token from the cache again."""
