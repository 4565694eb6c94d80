"""Quantized transformers models, beside torch's ways to run them and the inference engines."""

from __future__ import annotations

import argparse
import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from opdeck._utils.imports import require
from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import PROMPT, check_logits, kernel_of
from opdeck.bench.engines import (
    beams,
    cache_dtypes,
    decoding,
    encoding,
    families,
    quality,
    real_sizes,
    translating,
)
from opdeck.bench.perplexity import calibration_texts, default_texts, perplexity
from opdeck.bench.results import Case, Goal, short_name
from opdeck.inject import inject_model
from opdeck.integrations.transformers.running.size import weight_bytes
from opdeck.integrations.transformers.running.task import CAUSAL, FILL_MASK, Task
from opdeck.testing.timing import race

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MAIN = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = ("openai-community/gpt2", "google-t5/t5-small", "FacebookAI/roberta-base")

_STOCK, _INT8, _INT4, _DYNAMIC = "fp32", "opdeck int8", "opdeck int4", "dynamic int8"
_LIMIT = "reading int8's bytes"
_CALIBRATED = "opdeck int4, calibrated"
_NEW_TOKENS, _PREFILL, _TEXT_TOKENS = 32, 128, 512
_OURS = {_INT8: "int8", _INT4: "int4"}
_ENGINES = {
    "decoding": decoding,
    "sizes": real_sizes,
    "encoding": encoding,
    "translating": translating,
    "families": families,
    "beams": beams,
    "quality": quality,
    "cache": cache_dtypes,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="append",
        help="a hub name or a folder; may be repeated (default: SmolLM2-135M-Instruct, gpt2, "
        "t5-small and roberta-base). Other engines are then measured only with --only",
    )
    parser.add_argument(
        "--only",
        choices=["torch", *_ENGINES],
        help="measure one part: `torch` compares with stock transformers and torchao, and the "
        "others with the inference engines",
    )
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        metavar="FOLDER",
        help="where llama.cpp's programs are (default: PATH)",
    )
    parser.add_argument(
        "--converter", type=Path, metavar="FILE", help="llama.cpp's convert_hf_to_gguf.py"
    )


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    if options.only in (None, "torch"):
        for source in options.model or [MAIN, *(() if options.quick else OTHERS)]:
            yield from _measure(source, options)
    is_whole = not (options.only or options.model or options.quick)
    for part, engines in _ENGINES.items():
        if part == options.only or (is_whole and get_accelerator().device_type == "cpu"):
            for source in options.model or engines.MODELS:
                with tempfile.TemporaryDirectory() as folder:
                    yield from engines.run(source, Path(folder), options)


def _measure(source: str, options: argparse.Namespace) -> Iterator[Case | Goal]:
    task, name = Task(source), short_name(source)
    device = get_accelerator().current_device_name()
    models = _contenders(task.load_stock().to(device), peers=source not in OTHERS)
    tokens = 2 if options.quick else _NEW_TOKENS
    prompt = PROMPT.format("<mask>" if task.kind == FILL_MASK else "carries")
    ids = task.encode(prompt, tokens).to(device)
    for key, mode in _OURS.items():
        check_logits(task, models[key], models[_STOCK], mode)

    def timed(
        call: Callable[..., object], *args: Any, **more: Callable[[], object]
    ) -> dict[str, float]:
        calls = {key: partial(call, model, *args) for key, model in models.items()}
        return race({**calls, **more}, options.seconds)

    sizes = {key: weight_bytes(model) for key, model in models.items()}
    memory = torch.ones(sizes[_INT8] // 4, device=device)
    count = 1 if task.kind == FILL_MASK else tokens
    answering = timed(task.answer, ids, tokens, True, **{_LIMIT: memory.sum})
    answering |= {key: answering[key] / count for key in models}
    work = f"{ids.shape[1]}-token pass" if task.kind == FILL_MASK else "decoding, a token"
    yield Case(f"{name} {work}", answering, _LIMIT)

    texts = {label: _tokens(task, text).to(device) for label, text in default_texts().items()}
    prefill = timed(_prefill, task, texts["story"][:, :_PREFILL])
    yield Case(f"{name} {_PREFILL}-token prefill", prefill)

    ratios = {}
    if task.kind == CAUSAL and not options.quick:
        calibrated = {_CALIBRATED: _calibrated(task, models[_STOCK])}
        ratios = _perplexity_ratios(models | calibrated, texts)
    for key in models:
        figures: dict[str, float | str] = {
            "decoding ×" if count > 1 else "pass ×": answering[_STOCK] / answering[key],
            "prefill ×": prefill[_STOCK] / prefill[key],
            "bytes %": 100 * sizes[key] / sizes[_STOCK],
            **_labelled(ratios.get(key, {})),
            "kernel": kernel_of("linear") if key in _OURS else "",
        }
        yield Case(f"{name} {key}", {}, figures=figures)
    if ratios:
        yield Case(f"{name} {_CALIBRATED}", {}, figures=_labelled(ratios[_CALIBRATED]))

    if source == MAIN and ratios:
        yield from _main_goals(answering, prefill, sizes, ratios)
    else:
        worst = min(t[_STOCK] / t[key] for t in (answering, prefill) for key in _OURS)
        yield Goal(f"{name}: speed-up, worst case", worst, 1.0)


def _contenders(stock: PreTrainedModel, peers: bool) -> dict[str, PreTrainedModel]:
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


def _calibrated(task: Task, stock: PreTrainedModel) -> PreTrainedModel:
    samples = [_tokens(task, text).to(stock.device) for text in calibration_texts()]
    return inject_model(copy.deepcopy(stock), quantize="int4", calibration=samples)


def _tokens(task: Task, text: str) -> torch.Tensor:
    return task.tokenizer(text, return_tensors="pt")["input_ids"][:, :_TEXT_TOKENS]


def _labelled(ratios: dict[str, float]) -> dict[str, float | str]:
    return {f"perplexity × {label}": ratio for label, ratio in ratios.items()}


@torch.no_grad()
def _prefill(model: PreTrainedModel, task: Task, ids: torch.Tensor) -> object:
    return model(ids) if task.kind == FILL_MASK else task.answer(model, ids, 1)


def _perplexity_ratios(
    models: dict[str, PreTrainedModel], texts: dict[str, torch.Tensor]
) -> dict[str, dict[str, float]]:
    values = {k: {t: perplexity(m, ids) for t, ids in texts.items()} for k, m in models.items()}
    return {key: {t: own[t] / values[_STOCK][t] for t in texts} for key, own in values.items()}


def _main_goals(
    steps: dict[str, float],
    prefill: dict[str, float],
    sizes: dict[str, int],
    ratios: dict[str, dict[str, float]],
) -> Iterator[Goal]:
    yield Goal("int8 decoding against fp32", steps[_STOCK] / steps[_INT8], 2.5)
    if _DYNAMIC in steps:
        yield Goal("int8 decoding against dynamic int8", steps[_DYNAMIC] / steps[_INT8], 1.0)
    yield Goal("int4 decoding against int8", steps[_INT8] / steps[_INT4], 1.0)
    for key, speed, worse, share in ((_INT8, 1.3, 1.01, 0.30), (_INT4, 1.0, 1.10, 0.193)):
        mode = key.removeprefix("opdeck ")
        worst = max(ratios[key].values())
        yield Goal(f"{mode} prefill against fp32", prefill[_STOCK] / prefill[key], speed)
        yield Goal(f"{mode} perplexity against fp32, worst text", worst, worse, at_most=True)
        yield Goal(f"{mode} bytes against fp32", sizes[key] / sizes[_STOCK], share, at_most=True)
    worst = max(ratios[_CALIBRATED].values())
    yield Goal("calibrated int4 perplexity against fp32, worst text", worst, 1.05, at_most=True)
