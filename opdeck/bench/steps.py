"""Checks and times the steps of `generate`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck.inject import execution_path

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CHECKED_TOKENS, _TOLERANCE = 24, 0.1


def generate(model: PreTrainedModel, ids: Tensor, tokens: int, **settings: object) -> Tensor:
    """Exactly so many tokens, with no sampling."""
    settings |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)


def require_graph(model: PreTrainedModel) -> None:
    if not (path := execution_path(model)).startswith("a graph"):
        raise RuntimeError(f"decoding ran on {path}")


@torch.no_grad()
def check_steps(name: str, model: PreTrainedModel, stock: PreTrainedModel, ids: Tensor) -> None:
    """An int8 model's graph must equal its own steps, and come close to the stock model.

    Rounding makes a router pick another expert at a few tokens, so the median token counts.
    """
    settings = {"min_new_tokens": _CHECKED_TOKENS, "max_new_tokens": _CHECKED_TOKENS}
    settings |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(input_ids=ids, **settings)
    require_graph(model)
    logits = torch.cat(output.logits)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    own_steps = type(base).generate(base, input_ids=ids, **settings)  # transformers' loop
    if ids.is_cpu and not torch.equal(logits, torch.cat(own_steps.logits)):
        raise RuntimeError(f"{name}: the graph's logits differ from the model's own")
    expected = stock(input_ids=output.sequences[:, :-1]).logits[0, -_CHECKED_TOKENS:]
    error = float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())
    if not error <= _TOLERANCE:
        raise RuntimeError(f"{name}: the steps' logits are off by {error:.2g} of their norm")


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
