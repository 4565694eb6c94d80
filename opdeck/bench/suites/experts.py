"""Decoding a random model of Mixtral's shape, beside the stock model and llama.cpp."""

from __future__ import annotations

import argparse
import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from opdeck.accelerator import get_accelerator
from opdeck.bench.checks import kernel_of
from opdeck.bench.engines.llama_cpp import LlamaCpp
from opdeck.bench.engines.vocabulary import made_up_tokenizer
from opdeck.bench.results import OURS, Case, Goal
from opdeck.bench.steps import median_seconds
from opdeck.inject import inject_model
from opdeck.inject.quantize.planning import MODES
from opdeck.integrations.transformers.running.console import quiet_transformers
from opdeck.integrations.transformers.running.size import weight_bytes
from opdeck.integrations.transformers.saving.by_name import save_model
from opdeck.testing.timing import race

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENS, _PROMPT = 64, 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        metavar="FOLDER",
        help="where llama.cpp's programs are, to measure them too",
    )


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    stock = _mixtral(width=128 if options.quick else 1024).to(
        get_accelerator().current_device_name()
    )
    ours = {f"opdeck {mode}": inject_model(copy.deepcopy(stock), quantize=mode) for mode in MODES}
    ids = torch.randint(stock.vocab_size, (1, _PROMPT), device=stock.device)
    for name, model in ours.items():
        _check(name, model, stock)
    models = {**ours, "fp32": stock, "bf16": copy.deepcopy(stock).bfloat16()}

    def timed(prompt: int, tokens: int, contenders: dict[str, PreTrainedModel]) -> dict[str, float]:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        calls = {n: partial(m.generate, ids[:, :prompt], **lengths) for n, m in contenders.items()}
        return {name: seconds / tokens for name, seconds in race(calls, options.seconds).items()}

    steps = timed(1, _TOKENS, models)
    shares = {f"{n} bytes %": 100 * weight_bytes(m) / weight_bytes(stock) for n, m in ours.items()}
    yield Case("a token", steps, figures={**shares, "kernel": kernel_of("linear")})
    yield Case(f"a prompt of {_PROMPT}", timed(_PROMPT, 1, models))
    for name in ours:
        yield Goal(
            f"{name}: a token, against the faster float model",
            min(steps["fp32"], steps["bf16"]) / steps[name],
            2,
        )
    yield Goal("int8 bytes % of fp32", shares["opdeck int8 bytes %"], 30, at_most=True)

    def token_seconds(name: str) -> float:
        return timed(1, _TOKENS, {name: ours[name]})[name]

    if options.llama_cpp:
        with tempfile.TemporaryDirectory() as folder:
            write = partial(save_model, tokenizer=made_up_tokenizer(stock.vocab_size))
            peer = LlamaCpp(options.llama_cpp, stock, Path(folder), write)
            for mode in MODES:
                timers = {
                    OURS: partial(token_seconds, f"opdeck {mode}"),
                    "llama.cpp": partial(peer.seconds, mode, 1, 0, _TOKENS),
                }
                yield Case(f"a token, {mode}", median_seconds(timers))


def _mixtral(width: int) -> PreTrainedModel:
    """At a width of 1,024, Mixtral 8x7B with a quarter of the width and an eighth of the depth."""
    transformers = quiet_transformers()
    config = transformers.MixtralConfig(
        vocab_size=8000,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    return transformers.MixtralForCausalLM(config).eval()


@torch.no_grad()
def _check(name: str, model: PreTrainedModel, stock: PreTrainedModel) -> None:
    """On fixed choices, since a random router's change with the least error."""
    x = torch.randn(16, stock.config.hidden_size, device=stock.device)
    shares, choices = torch.rand(16, stock.config.num_local_experts, device=stock.device).topk(2)
    actual, expected = (m.model.layers[0].mlp.experts(x, choices, shares) for m in (model, stock))
    if not (actual - expected).norm() <= (0.03 if "8" in name else 0.2) * expected.norm():
        raise RuntimeError(f"{name}: the experts' values are off")
