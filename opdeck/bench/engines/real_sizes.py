"""Models of 1B parameters and more, from the same GGUF file as llama.cpp.

The files have Llama 3's shapes and random weights. They are written to the temporary folder one at
a time, and the largest, for `--model 8B`, takes 8.5 GB.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import opdeck
from opdeck._utils.imports import require
from opdeck._utils.tensors import on_huge_pages
from opdeck.bench.checks import check_graph
from opdeck.bench.opening import measure_opening, touch_memory
from opdeck.bench.results import OURS, Case, Goal, with_goal
from opdeck.bench.steps import TokenClock, generate, median_seconds, require_graph, step_seconds
from opdeck.integrations.transformers.running.size import weight_bytes
from opdeck.testing.timing import race

from .llama_cpp import Programs
from .peers import if_installed
from .random_files import SHAPES, write_random_llama

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODELS = ("1B", "3B")
_LIMIT, _PEER = "reading the weights", "llama.cpp"
_TOKENS, _PROMPT, _LONG_PROMPT = 32, 512, 4000
_NEAR_LIMIT = 0.9
_MOST_LIMIT_BYTES = 1 << 30  # far beyond any cache, and it leaves room for both engines' models
_MOST_ERROR = 0.01  # rounding a normal input to int8 costs 0.6%


def run(source: str, folder: Path, options: argparse.Namespace) -> Iterator[Case | Goal]:
    """`source` names one of `SHAPES`."""
    if source not in SHAPES:
        raise ValueError(f"--only sizes takes --model {', '.join(SHAPES)}, not {source}")
    peer = None
    with if_installed(_PEER):
        peer = Programs(options.llama_cpp)
    for mix in ("Q4_K_M", "Q8_0"):
        name, file = f"{source} {mix}", folder / f"{mix}.gguf"
        write_random_llama(file, SHAPES[source], mix)
        if mix == "Q4_K_M":
            yield from _opening(name, file, peer)
        model = opdeck.load_model(file)
        _check_products(name, model, file)
        check_graph(name, model, _ids(4))
        yield from _decoding(name, model, file, peer)
        if mix == "Q4_K_M":
            yield from _prompts(name, model, file, peer, is_quick=options.quick)
        del model
        file.unlink()


def _opening(name: str, file: Path, peer: Programs | None) -> Iterator[Case | Goal]:
    size = file.stat().st_size

    def time_peer(programs: Programs, touched: int, pause: float) -> float:
        time.sleep(pause)  # memory lies free for as long as during opdeck's imports
        touch_memory(touched, on_huge_pages=False)
        return programs.opening_seconds(file)

    for memory, is_touched in (("as found", False), ("just touched", True)):
        ours = measure_opening(file, touches_memory=is_touched)
        theirs = _peers(peer, time_peer, size * is_touched, ours.import_seconds)
        seconds = {OURS: ours.seconds} | median_seconds(theirs)
        figures = {"imports, s": ours.import_seconds, "resident / file": ours.held_bytes / size}
        case = Case(f"{name} opening to the first token, memory {memory}", seconds, figures=figures)
        yield case
        if case.speedup:
            yield Goal(f"{case.name}, over {_PEER}'s", 1 / case.speedup, 2, at_most=True)
    yield Goal(f"{name} weights, over the file", ours.weight_bytes / size, 1.05, at_most=True)
    yield Goal(f"{name} peak memory, over the file", ours.peak_bytes / size, 1.25, at_most=True)


def _decoding(
    name: str, model: PreTrainedModel, file: Path, peer: Programs | None
) -> Iterator[Case | Goal]:
    head = model.get_output_embeddings().weight
    unread = sum(p.nbytes for p in model.get_input_embeddings().parameters() if p is not head)
    read = weight_bytes(model) - unread
    memory = on_huge_pages(torch.empty(min(read, _MOST_LIMIT_BYTES) // 4)).fill_(1)
    timers = {OURS: partial(step_seconds, model, _ids(1), _TOKENS)}
    reading = {_LIMIT: lambda: race({_LIMIT: memory.sum}, 0.1)[_LIMIT] * read / memory.nbytes}
    seconds = median_seconds(timers | _peers(peer, Programs.seconds, file, 1, 1, _TOKENS) | reading)
    share, is_q8 = seconds[_LIMIT] / seconds[OURS], file.stem == "Q8_0"
    case = Case(f"{name} decoding, a token", seconds, _LIMIT, {"share of the limit": share})
    if is_q8 and share >= _NEAR_LIMIT:  # memory then leaves no room to beat a peer
        yield from (case, Goal(f"{case.name}, share of the limit", share, _NEAR_LIMIT))
    else:
        yield from with_goal(case, _PEER, 1.1 if is_q8 else 1.15)


def _prompts(
    name: str, model: PreTrainedModel, file: Path, peer: Programs | None, *, is_quick: bool
) -> Iterator[Case | Goal]:
    timers = {OURS: partial(step_seconds, model, _ids(_PROMPT), 0)}
    seconds = median_seconds(timers | _peers(peer, Programs.seconds, file, 1, _PROMPT, 0))
    yield from with_goal(Case(f"{name} {_PROMPT}-token prompt", seconds), _PEER, 2.2)
    if is_quick:
        return
    # These take minutes, so each engine gives both figures in one run.
    both = {OURS: _prompt_and_step_seconds(model, _ids(_LONG_PROMPT))}
    if peer:
        both[_PEER] = peer.prompt_and_step_seconds(file, _LONG_PROMPT, _TOKENS)
    prompt, step = ({engine: pair[at] for engine, pair in both.items()} for at in (0, 1))
    yield from with_goal(Case(f"{name} {_LONG_PROMPT:,}-token prompt", prompt), _PEER, 2.2)
    yield from with_goal(Case(f"{name} decoding after {_LONG_PROMPT:,} tokens", step), _PEER, 1.5)


def _prompt_and_step_seconds(model: PreTrainedModel, ids: Tensor) -> tuple[float, float]:
    """The graph is captured between the first two tokens, which is in neither figure."""
    start, clock = time.perf_counter(), TokenClock()
    generate(model, ids, _TOKENS + 2, streamer=clock)
    require_graph(model)
    _, first, second, *_, last = clock.times
    return first - start, (last - second) / _TOKENS


def _check_products(name: str, model: PreTrainedModel, file: Path) -> None:
    """A layer of each block type, against the `gguf` package's values."""
    gguf, block = require("gguf", "engines"), model.model.layers[-1].mlp
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for part in ("up", "down"):
        tensor = stored[f"blk.{model.config.num_hidden_layers - 1}.ffn_{part}.weight"]
        values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        x = torch.randn(32, values.shape[1])
        expected, actual = x @ values.T, getattr(block, f"{part}_proj")(x)
        if not (error := (actual - expected).norm() / expected.norm()) <= _MOST_ERROR:
            raise RuntimeError(f"{name}: {tensor.name}'s product is off by {error:.2g} of its norm")


def _ids(count: int) -> Tensor:
    return torch.randint(3, 4096, (1, count))


def _peers(
    peer: Programs | None, timer: Callable[..., float], *args: object
) -> dict[str, Callable[[], float]]:
    return {_PEER: partial(timer, peer, *args)} if peer else {}
