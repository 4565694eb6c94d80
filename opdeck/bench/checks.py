"""What a benchmark checks before it times anything: the values, and which kernel gives them."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck.integrations.transformers.running.task import FILL_MASK, Task
from opdeck.op_builder import create_op_builder

from .steps import require_graph

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PROMPT = "translate English to German: The river {} more than water towards the sea, and"
_TOLERANCES = {"int8": 0.1, "int4": 0.5}
_CHECKED_TOKENS = 24
# As a multiple of what rounding the weights alone does. That differs widely by architecture.
_MOST_ERROR, _GROUP = 3, 32


def kernel_of(op: str) -> str:
    return str(create_op_builder(op).kernel())


def require_close(name: str, actual: Tensor, expected: Tensor) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    if not error <= max(2 * torch.finfo(actual.dtype).eps, 1e-5):
        raise RuntimeError(f"{name}: opdeck's values are off by {float(error):.2g} of their norm")


def check_logits(task: Task, model: PreTrainedModel, stock: PreTrainedModel, mode: str) -> None:
    """A quantized model's logits must be close to the stock model's."""
    word = "<mask>" if task.kind == FILL_MASK else "carries"
    ids = task.encode(PROMPT.format(word), 4).to(stock.device)
    answer = task.answer(stock, ids, 4)
    actual, expected = (task.logits(each, ids, answer) for each in (model, stock))
    error = float((actual - expected).norm() / expected.norm())
    if not error <= _TOLERANCES[mode]:
        raise RuntimeError(f"{task.source}: {mode}'s logits are off by {error:.2g} of their norm")


@torch.no_grad()
def check_graph(name: str, model: PreTrainedModel, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The graph must give the logits of transformers' loop. Returns the sequences and logits."""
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
