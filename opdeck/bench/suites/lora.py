"""A training step of peft's LoRA on a quantized model, beside the float model."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import check_logits, kernel_of
from opdeck.bench.perplexity import calibration_texts
from opdeck.bench.results import Case, Goal
from opdeck.inject import inject_model
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.transformers.running.task import Task
from opdeck.testing.timing import race

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROWS, _LENGTH, _STEPS = 2, 128, 24


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    task, device = Task(_MODEL), get_accelerator().current_device_name()
    stock = task.load_stock().to(device)
    bases = {f"opdeck {mode}": inject_model(copy.deepcopy(stock), quantize=mode) for mode in MODES}
    for mode, model in zip(MODES, bases.values(), strict=True):
        check_logits(task, model, stock, mode)
    others = {"fp32": stock, "bf16": copy.deepcopy(stock).bfloat16()}
    steps = {name: _stepper(model) for name, model in (bases | others).items()}
    ids = (
        task.tokenizer("\n".join(calibration_texts()), return_tensors="pt").input_ids[0].to(device)
    )
    count = 2 if options.quick else _STEPS
    batches = ids[: count * _ROWS * _LENGTH].view(_ROWS, count, _LENGTH).unbind(1)

    losses = {name: torch.stack([*map(steps[name], batches)]) for name in (*bases, "fp32")}
    with torch.no_grad():
        untrained = torch.stack([others["bf16"](batch, labels=batch).loss for batch in batches])
    figures: dict[str, float | str] = {"kernel": kernel_of("linear")}
    for name, curve in {**losses, "untrained": untrained}.items():
        figures[f"{name} loss, later half"] = float(curve[count // 2 :].mean())
    times = race({name: partial(step, batches[0]) for name, step in steps.items()}, options.seconds)
    yield Case(f"a step of {_ROWS} × {_LENGTH} tokens", times, figures=figures)
    for name in bases:
        yield Goal(f"{name}: a step, against fp32", times["fp32"] / times[name], 1.0)
        apart = float((losses[name] / losses["fp32"] - 1).abs().max())
        yield Goal(f"{name}: the loss's largest share off fp32's", apart, 0.05, at_most=True)


def _stepper(base: PreTrainedModel) -> Callable[[Tensor], Tensor]:
    peft = require("peft", "bench")
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)

    def step(batch: Tensor) -> Tensor:
        (loss := model(batch, labels=batch, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
