"""Quantized transformers models, beside stock fp32, bf16, torchao and torch's dynamic int8."""

import argparse
import copy
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from opdeck._optional import require
from opdeck.accelerator import get_accelerator
from opdeck.bench._perplexity import default_texts, perplexity
from opdeck.bench._rowwise import kernel_of
from opdeck.bench._timing import race
from opdeck.bench.results import Case, Goal
from opdeck.bench.tasks import CAUSAL, FILL_MASK, Task, weight_bytes

MAIN = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = ("openai-community/gpt2", "google-t5/t5-small", "FacebookAI/roberta-base")

_STOCK, _INT8, _INT4, _DYNAMIC = "fp32", "opdeck int8", "opdeck int4", "dynamic int8"
_LIMIT = "reading int8's bytes"
_PROMPT = "translate English to German: The river <mask> more than water towards the sea, and"
_NEW_TOKENS, _PREFILL, _TEXT_TOKENS = 32, 128, 512
# A model whose logits are further than this share of their norm from fp32's is not timed.
_TOLERANCES = {_INT8: 0.1, _INT4: 0.5}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="append",
        help="a hub name or a folder; may be repeated (default: SmolLM2-135M-Instruct, gpt2, "
        "t5-small and roberta-base)",
    )


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    for source in options.model or [MAIN, *(() if options.quick else OTHERS)]:
        yield from _measure(source, options)


def _measure(source: str, options: argparse.Namespace) -> Iterator[Case | Goal]:
    task, name = Task(source), source.rstrip("/").rpartition("/")[2]
    device = get_accelerator().current_device_name()
    models = _contenders(task.load_stock().to(device), peers=source not in OTHERS)
    tokens = 2 if options.quick else _NEW_TOKENS
    prompt = _PROMPT if task.kind == FILL_MASK else _PROMPT.replace("<mask>", "carries")
    ids = task.encode(prompt, tokens).to(device)
    _check_values(task, models, ids)

    def timed(call: Callable[..., object], *args: Any, **more: Any) -> dict[str, float]:
        calls = {key: partial(call, model, *args) for key, model in models.items()}
        return race({**calls, **more}, options.seconds)

    sizes = {key: weight_bytes(model) for key, model in models.items()}
    memory = torch.ones(sizes[_INT8] // 4, device=device)
    count = 1 if task.kind == FILL_MASK else tokens
    answering = timed(task.answer, ids, tokens, True, **{_LIMIT: memory.sum})
    answering |= {key: answering[key] / count for key in models}
    work = f"{ids.shape[1]}-token pass" if task.kind == FILL_MASK else "decoding, a token"
    yield Case(f"{name} {work}", answering, _LIMIT)

    texts = {
        label: task.tokenizer(text, return_tensors="pt")["input_ids"][:, :_TEXT_TOKENS].to(device)
        for label, text in default_texts().items()
    }
    prefill = timed(_prefill, task, texts["story"][:, :_PREFILL])
    yield Case(f"{name} {_PREFILL}-token prefill", prefill)

    ratios = _perplexity_ratios(models, texts) if task.kind == CAUSAL and not options.quick else {}
    for key in models:
        figures: dict[str, float | str] = {
            "decoding ×" if count > 1 else "pass ×": answering[_STOCK] / answering[key],
            "prefill ×": prefill[_STOCK] / prefill[key],
            "bytes %": 100 * sizes[key] / sizes[_STOCK],
            **{f"perplexity × {label}": ratio for label, ratio in ratios.get(key, {}).items()},
            "kernel": kernel_of("linear") if key in _TOLERANCES else "",
        }
        yield Case(f"{name} {key}", {}, figures=figures)

    if source == MAIN and ratios:
        yield from _main_goals(answering, prefill, sizes, ratios)
    else:
        worst = min(t[_STOCK] / t[key] for t in (answering, prefill) for key in _TOLERANCES)
        yield Goal(f"{name}: speed-up, worst case", worst, 1.0)


def _contenders(stock: Any, peers: bool) -> dict[str, Any]:
    from opdeck.inject import inject_model

    models = {
        _INT8: inject_model(copy.deepcopy(stock), quantize="int8"),
        _INT4: inject_model(copy.deepcopy(stock), quantize="int4"),
        _STOCK: stock,
    }
    if peers:
        models["bf16"] = copy.deepcopy(stock).bfloat16()
        torchao = require("torchao.quantization", "bench")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # both warn of their own deprecations
            models["torchao int8"] = copy.deepcopy(stock)
            torchao.quantize_(models["torchao int8"], torchao.Int8WeightOnlyConfig())
            if stock.device.type == "cpu":
                models[_DYNAMIC] = torch.ao.quantization.quantize_dynamic(stock, {torch.nn.Linear})
    return models


def _check_values(task: Task, models: dict[str, Any], ids: torch.Tensor) -> None:
    answer = task.answer(models[_STOCK], ids, 4)
    expected = task.logits(models[_STOCK], ids, answer)
    for key, tolerance in _TOLERANCES.items():
        error = float((task.logits(models[key], ids, answer) - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise RuntimeError(
                f"{task.source}: {key}'s logits are off by {error:.2g} of their norm"
            )


@torch.no_grad()
def _prefill(model: Any, task: Task, ids: torch.Tensor) -> object:
    return model(ids) if task.kind == FILL_MASK else task.answer(model, ids, 1)


def _perplexity_ratios(
    models: dict[str, Any], texts: dict[str, torch.Tensor]
) -> dict[str, dict[str, float]]:
    values = {k: {t: perplexity(m, ids) for t, ids in texts.items()} for k, m in models.items()}
    return {key: {t: own[t] / values[_STOCK][t] for t in texts} for key, own in values.items()}


def _main_goals(
    decoding: dict[str, float],
    prefill: dict[str, float],
    sizes: dict[str, int],
    ratios: dict[str, dict[str, float]],
) -> Iterator[Goal]:
    yield Goal("int8 decoding against fp32", decoding[_STOCK] / decoding[_INT8], 2.5)
    if _DYNAMIC in decoding:
        yield Goal("int8 decoding against dynamic int8", decoding[_DYNAMIC] / decoding[_INT8], 1.0)
    yield Goal("int4 decoding against int8", decoding[_INT8] / decoding[_INT4], 1.0)
    for key, speed, worse, share in ((_INT8, 1.3, 1.01, 0.30), (_INT4, 1.0, 1.25, 0.22)):
        mode = key.removeprefix("opdeck ")
        mean = statistics.geometric_mean(ratios[key].values())
        yield Goal(f"{mode} prefill against fp32", prefill[_STOCK] / prefill[key], speed)
        yield Goal(f"{mode} perplexity against fp32, geometric mean", mean, worse, at_most=True)
        yield Goal(f"{mode} bytes against fp32", sizes[key] / sizes[_STOCK], share, at_most=True)
