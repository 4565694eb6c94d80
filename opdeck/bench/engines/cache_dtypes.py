"""What a 16-bit or 8-bit KV cache saves in bytes and in time, and what it costs in quality."""

from __future__ import annotations

import argparse
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.bench.perplexity import default_texts
from opdeck.bench.results import Case, Goal, short_name
from opdeck.bench.steps import TokenClock
from opdeck.inject import inject_model
from opdeck.integrations.transformers.running.task import Task
from opdeck.ops.attention.functions import CACHE_TYPES

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct",)

_FULL = "full"
_TEXT_TOKENS, _CONTEXT, _NEW_TOKENS = 512, 4000, 48


def run(source: str, folder: Path, options: argparse.Namespace) -> Iterator[Case | Goal]:
    """Quality is measured in float, since int8 layers would add their own noise to any change."""
    task, device = Task(source), get_accelerator().current_device_name()
    model = inject_model(task.load_stock().to(device))
    length, context = (32, 64) if options.quick else (_TEXT_TOKENS, _CONTEXT)
    texts = [
        task.tokenizer(text, return_tensors="pt")["input_ids"][:, :length].to(device)
        for text in default_texts().values()
    ]
    figures = _quality(model, texts)
    inject_model(model, quantize="int8")
    ids = torch.cat(texts * (context // length + 1), 1)[:, :context]
    steps, sizes = zip(*(_step_and_bytes(model, ids, kind) for kind in figures), strict=True)
    name = short_name(source)
    for (kind, quality), step, size in zip(figures.items(), steps, sizes, strict=True):
        costs = {"bytes %": 100 * size / sizes[0], f"tokens/s after {context}": 1 / step}
        yield Case(f"{name} {kind} cache", {}, figures={**costs, **quality})


@torch.no_grad()
def _quality(model: PreTrainedModel, texts: list[Tensor]) -> dict[str, dict[str, float | str]]:
    from opdeck.integrations.transformers.generation.cache_dtype import cache_arguments

    divergences: dict[str, list[Tensor]] = {kind: [] for kind in CACHE_TYPES}
    agreements: dict[str, list[Tensor]] = {kind: [] for kind in CACHE_TYPES}
    for ids in texts:
        full = model(ids).logits[0].cpu().double().log_softmax(-1)
        for kind in CACHE_TYPES:
            logits = model(ids, **cache_arguments(model, kind)).logits[0]
            own = logits.cpu().double().log_softmax(-1)
            divergences[kind].append((full.exp() * (full - own)).sum(-1))
            agreements[kind].append(own.argmax(-1) == full.argmax(-1))
    figures: dict[str, dict[str, float | str]] = {_FULL: {}}
    for kind in CACHE_TYPES:
        figures[kind] = {
            "KL divergence": f"{float(torch.cat(divergences[kind]).mean()):.1e}",
            "same best token %": 100 * float(torch.cat(agreements[kind]).double().mean()),
        }
    return figures


def _step_and_bytes(model: PreTrainedModel, ids: Tensor, kind: str) -> tuple[float, int]:
    """The median time between two tokens, which leaves out the prompt and the capture."""
    clock = TokenClock()
    outputs: Any = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        min_new_tokens=_NEW_TOKENS,
        max_new_tokens=_NEW_TOKENS,
        return_dict_in_generate=True,
        streamer=clock,
        kv_cache_dtype=None if kind == _FULL else kind,
    )
    cache = outputs["cache" if "cache" in outputs else "past_key_values"]
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    step = statistics.median(b - a for a, b in itertools.pairwise(clock.times))
    return step, sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
