"""Llama models through `generate`, beside llama.cpp."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from opdeck._utils.tensors import on_huge_pages
from opdeck.bench.checks import check_logits
from opdeck.bench.results import OURS, Case, Goal, short_name, with_goal
from opdeck.bench.steps import call_seconds, median_seconds, step_seconds
from opdeck.inject import inject_model
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.transformers.running.size import weight_bytes
from opdeck.integrations.transformers.running.task import Task
from opdeck.testing.timing import race

from .llama_cpp import LlamaCpp
from .peers import if_installed

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
_LIMIT, _PEER = "reading the weights", "llama.cpp"
# The batch, the prompt's tokens, the new ones, and the target.
_WORK = {
    "decoding, a token": (1, 1, 128, 1.15),
    "decoding after 1,024 tokens": (1, 1024, 128, 1.15),
    "decoding a batch of 8, a step": (8, 16, 64, 1.15),
    "512-token prompt": (1, 512, 0, 1.5),
}


def run(source: str, folder: Path, options: argparse.Namespace) -> Iterator[Case | Goal]:
    task, peer = Task(source), None
    stock = task.load_stock()
    with if_installed(_PEER):
        peer = LlamaCpp(options.llama_cpp, stock, folder)
    for mode in MODES:
        name = f"{short_name(source)} {mode}"
        model = inject_model(copy.deepcopy(stock), quantize=mode)
        check_logits(task, model, stock, mode)
        first, second = (call_seconds(model, torch.ones(1, 1).long(), 32) for _ in range(2))
        yield Goal(f"{name}: the first call's extra seconds", first - second, 1, at_most=True)
        memory = on_huge_pages(torch.empty(weight_bytes(model) // 4)).fill_(1)
        for work, (batch, prompt, tokens, target) in _WORK.items():
            ids = torch.randint(3, stock.config.vocab_size, (batch, prompt))
            timers: dict[str, Callable[[], float]] = {
                OURS: partial(step_seconds, model, ids, tokens)
            }
            if peer:
                timers[_PEER] = partial(peer.seconds, mode, batch, prompt, tokens)
            timers[_LIMIT] = partial(_reading, memory)
            call_seconds(model, ids, tokens + 1)
            seconds = median_seconds(timers)
            case = Case(f"{name} {work}", seconds, _LIMIT)
            yield from with_goal(case, _PEER, target)
            if prompt == 1:
                yield Goal(
                    f"{case.name}, share of the limit", seconds[_LIMIT] / seconds[OURS], 0.85
                )


def _reading(memory: Tensor) -> float:
    return race({_LIMIT: memory.sum}, 0.1)[_LIMIT]
