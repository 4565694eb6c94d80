"""Checks and times the steps of `generate`."""

from __future__ import annotations

import copy
import time
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck.inject import execution_path

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CHECKED_TOKENS = 24
# As a multiple of what rounding the weights alone does. That differs widely by architecture.
_MOST_ERROR, _GROUP = 3, 32


def generate(model: PreTrainedModel, ids: Tensor, tokens: int, **settings: object) -> Tensor:
    """Exactly so many tokens, with no sampling."""
    settings |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)


def require_graph(model: PreTrainedModel) -> None:
    if not (path := execution_path(model)).startswith("a graph"):
        raise RuntimeError(f"decoding ran on {path}")


@torch.no_grad()
def check_graph(name: str, model: PreTrainedModel, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Its graph must equal its own steps. It gives the sequences and the new tokens' logits."""
    settings = {"min_new_tokens": _CHECKED_TOKENS, "max_new_tokens": _CHECKED_TOKENS}
    settings |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(input_ids=ids, **settings)
    require_graph(model)
    logits = torch.cat(output.logits)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    own_steps = type(base).generate(base, input_ids=ids, **settings)  # transformers' loop
    if ids.is_cpu and not torch.equal(logits, torch.cat(own_steps.logits)):
        raise RuntimeError(f"{name}: the graph's logits differ from the model's own")
    return output.sequences, logits


@torch.no_grad()
def check_steps(name: str, model: PreTrainedModel, stock: PreTrainedModel, ids: Tensor) -> None:
    """An int8 model's graph must also come close to the stock model."""
    sequences, logits = check_graph(name, model, ids)
    expected, rounded = (
        each(input_ids=sequences[:, :-1]).logits[0, -_CHECKED_TOKENS:]
        for each in (stock, _with_rounded_weights(stock))
    )
    error, usual = _median_error(logits, expected), _median_error(rounded, expected)
    if not error <= _MOST_ERROR * usual:
        raise RuntimeError(
            f"{name}: the steps' logits are off by {error:.2g} of their norm, and the stock "
            f"model's by {usual:.2g} on rounded weights"
        )


def _with_rounded_weights(stock: PreTrainedModel) -> PreTrainedModel:
    """In 8 bits, with none of opdeck's code."""
    rounded = copy.deepcopy(stock)
    for weight in rounded.parameters():
        if weight.dim() > 1 and weight.shape[-1] % _GROUP == 0:
            groups = weight.view(-1, _GROUP)
            steps = groups.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            groups.div_(steps).round_().mul_(steps)
    return rounded


def _median_error(logits: Tensor, expected: Tensor) -> float:
    """Rounding makes a router pick another expert at a few tokens, so the median token counts.

    A softmax ignores the logits' mean, which would only hide an error here.
    """
    logits, expected = (each - each.mean(1, keepdim=True) for each in (logits, expected))
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())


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
