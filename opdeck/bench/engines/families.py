"""Other architectures than Llama in int8, beside llama.cpp."""

import argparse
import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from opdeck._utils.imports import require
from opdeck.bench.checks import PROMPT, check_steps
from opdeck.bench.random_inputs import LARGE_QWEN, random_model
from opdeck.bench.results import OURS, Case, Goal, short_name, with_goal
from opdeck.bench.steps import generate, median_seconds, step_seconds
from opdeck.inject import inject_model
from opdeck.integrations.transformers.running.task import Task

from .llama_cpp import LlamaCpp, convert_with
from .peers import if_installed

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_QWEN = "Qwen3.5-0.8B's shape"
MODELS = ("ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolVLM-256M-Instruct", _QWEN)
# The converter wants a tokenizer that it knows, and pads its vocabulary.
_SOME_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PEER = "llama.cpp"
# The prompt's tokens, the new ones, and the target.
_WORK = {"decoding, a token": (1, 128, 1.15)}
_QWEN_WORK = {"decoding, a token": (1, 128, 1.1), "512-token prompt": (512, 0, 1.5)}


def run(source: str, folder: Path, options: argparse.Namespace) -> Iterator[Case | Goal]:
    is_random, name = source == _QWEN, short_name(source)
    task, peer = Task(_SOME_TOKENIZER if is_random else source), None
    stock = random_model("qwen3_5_text", LARGE_QWEN) if is_random else task.load_stock()
    with if_installed(_PEER):
        if is_random:  # it has no layer that drafts tokens
            write = convert_with(options.converter, partial(_save, task, folder), "--no-mtp")
        else:
            write = convert_with(options.converter, lambda _: as_published(source))
        peer = LlamaCpp(options.llama_cpp, stock, folder, write)
    model = inject_model(copy.deepcopy(stock), quantize="int8")
    check_steps(name, model, stock, task.encode(PROMPT.format("carries"), 0))
    del stock
    for work, (prompt, tokens, target) in (_QWEN_WORK if is_random else _WORK).items():
        ids = torch.randint(3, 4096, (1, prompt))
        generate(model, ids, tokens + 1)
        timers = {OURS: partial(step_seconds, model, ids, tokens)}
        if peer:
            timers[_PEER] = partial(peer.seconds, "int8", 1, prompt, tokens)
        yield from with_goal(Case(f"{name} int8 {work}", median_seconds(timers)), _PEER, target)


def _save(task: Task, folder: Path, model: "PreTrainedModel") -> Path:
    model.save_pretrained(saved := folder / "saved")
    task.tokenizer.save_pretrained(saved)
    return saved


def as_published(source: str) -> Path:
    """transformers saves the layers' types under new names, which the converter misreads."""
    if Path(source).is_dir():
        return Path(source)
    download = require("huggingface_hub", "bench").snapshot_download
    return Path(download(source, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
