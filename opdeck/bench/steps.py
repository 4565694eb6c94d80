"""Times the steps of `generate`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck.inject import execution_path

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ROUNDS = 3


class TokenClock:
    """A streamer for `generate` that notes when the prompt comes, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def median_seconds(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Interleaves contenders that time themselves, as llama.cpp's programs do."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in timers}


def generate(model: PreTrainedModel, ids: Tensor, tokens: int, **settings: object) -> Tensor:
    """Exactly so many tokens, with no sampling."""
    settings |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)


def require_graph(model: PreTrainedModel) -> None:
    if not (path := execution_path(model)).startswith("a graph"):
        raise RuntimeError(f"decoding ran on {path}")


def step_seconds(model: PreTrainedModel, ids: Tensor, tokens: int) -> float:
    """What a step adds to a whole call of `generate`; or with no `tokens`, the prompt's time."""
    prompt = call_seconds(model, ids, 1)
    return (call_seconds(model, ids, tokens + 1) - prompt) / tokens if tokens else prompt


def call_seconds(model: PreTrainedModel, ids: Tensor, tokens: int) -> float:
    start = time.perf_counter()
    generate(model, ids, tokens)
    seconds = time.perf_counter() - start
    if tokens > 1:
        require_graph(model)
    return seconds
