"""How `opdeck run` compares models. A list holds ours, and then the stock model, if any."""

from __future__ import annotations

import statistics
import time
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck.bench.report import duration
from opdeck.integrations.transformers.running.size import weight_bytes
from opdeck.integrations.transformers.running.task import FILL_MASK, Task

from .prompt import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A count and no time limit, so that every rank runs the same number.
_ROUNDS = 3


def agreement(
    prompt: Prompt, models: list[PreTrainedModel], answers: list[Tensor]
) -> dict[str, str]:
    ours, stock = (prompt.logits(model, answers[1]) for model in models)
    same = int((ours.argmax(-1) == stock.argmax(-1)).sum())
    identical = torch.equal(*answers)
    return {
        "stock": "the same output" if identical else prompt.text(answers[1]),
        "agreement": f"the same best token at {same} of {len(stock)} positions; "
        f"logits within {float((ours - stock).abs().max()):.2g}",
    }


def speed(prompt: Prompt, models: list[PreTrainedModel], tokens: int) -> str:
    seconds = seconds_per_answer(prompt, models, tokens)
    ratio = f" stock ({seconds[1] / seconds[0]:.2f}×)" if len(models) > 1 else ""
    text = " against ".join(rate(prompt.task, each, tokens) for each in seconds) + ratio
    if prompt.task.kind == FILL_MASK:
        return text
    return f"{text}, for {tokens} new tokens and the prefill of {prompt.ids.shape[1]}"


def seconds_per_answer(prompt: Prompt, models: list[PreTrainedModel], tokens: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in models]
    for _ in range(1 if prompt.images else _ROUNDS):  # a CPU may take many seconds for an image
        for model, times in zip(models, samples, strict=True):
            start = time.perf_counter()
            prompt.answer(model, tokens, exactly=True).cpu()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def rate(task: Task, seconds: float, tokens: int) -> str:
    if task.kind == FILL_MASK:
        return f"{duration(seconds)} a pass"
    return f"{tokens / seconds:.1f} tokens/s"


def size(models: list[PreTrainedModel], ranks: int) -> str:
    sizes = [weight_bytes(model) for model in models]
    text = " against ".join(f"{each / 1e6:.1f} MB" for each in sizes)
    if len(models) == 1:
        return text
    where = " on this rank" if ranks > 1 else ""
    return f"{text} stock ({sizes[0] / sizes[1]:.0%}{where})"
