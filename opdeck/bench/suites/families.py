"""Decoding in int8 on recent architectures, with beams, and with an unmerged adapter."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import check_steps
from opdeck.bench.random_inputs import SMALL, random_model
from opdeck.bench.results import OURS, Case, Goal, with_goal
from opdeck.bench.steps import call_seconds, generate, require_graph
from opdeck.graphs.capture import device_obstacle
from opdeck.inject import inject_model
from opdeck.integrations.transformers.running.task import Task
from opdeck.testing.timing import race

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _TOKENS, _BEAMS, _RANK = 16, 128, 4, 16
_PLAIN = "without the adapter"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", choices=[*SMALL, "beams", "adapter"], help="measure one architecture or feature"
    )


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    device = torch.device(get_accelerator().current_device_name())
    if device_obstacle(device):
        return
    ids = torch.randint(3, 4096, (1, _PROMPT), generator=torch.Generator().manual_seed(0))
    ids = ids.to(device)
    for model_type, settings in SMALL.items():
        if options.only in (None, model_type):
            stock = random_model(model_type, settings).to(device)
            yield from _against_stock(model_type, stock, ids, options)
    llama = random_model("llama", SMALL["llama"]).to(device)
    if options.only in (None, "beams"):
        yield from _against_stock(f"llama, {_BEAMS} beams", llama, ids, options, beams=_BEAMS)
    if options.only in (None, "adapter"):
        yield from _with_adapter("llama", llama, ids, options, share=0.7)
        if not options.quick:
            stock = Task(_SMOLLM2).load_stock().to(device)
            yield from _with_adapter("SmolLM2", stock, ids, options, share=0.85)


def _against_stock(
    name: str, stock: PreTrainedModel, ids: Tensor, options: argparse.Namespace, beams: int = 1
) -> Iterator[Case | Goal]:
    model = inject_model(copy.deepcopy(stock), quantize="int8")
    check_steps(name, model, stock, ids)
    if beams > 1 and ids.is_cpu:  # elsewhere the last bits differ, and so may the search
        _check_beams(model, ids, beams)
    seconds = _race({OURS: model, "stock fp32": stock}, ids, options, num_beams=beams)
    require_graph(model)
    yield from with_goal(Case(f"{name}: a token", seconds), "stock", 3)


def _check_beams(model: PreTrainedModel, ids: Tensor, beams: int) -> None:
    settings = {"num_beams": beams, "max_new_tokens": _TOKENS}
    expected = type(model).generate(model, ids, **settings)  # transformers' own loop
    if not torch.equal(model.generate(ids, **settings), expected):
        raise RuntimeError("beam search finds other tokens than transformers' loop")


def _with_adapter(
    name: str, stock: PreTrainedModel, ids: Tensor, options: argparse.Namespace, share: float
) -> Iterator[Case | Goal]:
    plain = inject_model(copy.deepcopy(stock), quantize="int8")
    model, unused = (_adapted(copy.deepcopy(plain)) for _ in range(2))
    check_steps(f"{name} with an adapter", model, _adapted(stock), ids)
    seconds = _race({OURS: model, _PLAIN: plain}, ids, options)
    require_graph(model)
    require_graph(plain)
    yield Case(f"{name}, LoRA on every projection: a token", seconds, _PLAIN)
    yield Goal(f"{name}: share of the speed {_PLAIN}", seconds[_PLAIN] / seconds[OURS], share)
    first, second = (call_seconds(unused, ids, 32) for _ in range(2))  # its kernels are built now
    yield Goal(f"{name}, LoRA: the first call's extra seconds", first - second, 1, at_most=True)


def _adapted(model: PreTrainedModel) -> PreTrainedModel:
    peft = require("peft", "bench")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=_RANK, target_modules="all-linear"))
    generator = torch.Generator().manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.detach().copy_(torch.randn(parameter.shape, generator=generator) * 0.02)
    return adapted.eval()


def _race(
    models: dict[str, PreTrainedModel], ids: Tensor, options: argparse.Namespace, **settings: int
) -> dict[str, float]:
    """A token's share of a whole call, prompt included."""
    tokens = _TOKENS // 8 if options.quick else _TOKENS
    calls = {key: partial(generate, each, ids, tokens, **settings) for key, each in models.items()}
    return {key: seconds / tokens for key, seconds in race(calls, options.seconds).items()}
