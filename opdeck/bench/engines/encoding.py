"""Encoders in int8, beside ONNX Runtime, CTranslate2 and OpenVINO."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck.bench.results import OURS, Case, Goal, short_name, with_goal
from opdeck.inject import inject_model
from opdeck.integrations.transformers.running.console import quiet_transformers
from opdeck.testing.timing import race

from .peers import Encoder, encoders

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODELS = ("google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2")
_SHAPES = ((1, 16), (8, 128))
_TOLERANCE = 0.1


def run(source: str, folder: Path, options: argparse.Namespace) -> Iterator[Case | Goal]:
    import numpy

    stock = quiet_transformers().AutoModel.from_pretrained(source, dtype=torch.float32).eval()
    ours = partial(_hidden_states, inject_model(copy.deepcopy(stock), quantize="int8"))
    engines: dict[str, Encoder] = {OURS: ours, **encoders(source, stock, folder)}
    for batch, tokens in _SHAPES:
        ids = torch.randint(1000, stock.config.vocab_size, (batch, tokens))
        expected = _hidden_states(stock, ids)
        results = {name: torch.tensor(numpy.asarray(run(ids))) for name, run in engines.items()}
        errors = {
            name: float((y - expected).norm() / expected.norm()) for name, y in results.items()
        }
        if not errors[OURS] <= _TOLERANCE:
            raise RuntimeError(f"{source}: int8 is off by {errors[OURS]:.2g} of its norm")
        calls = {name: partial(run, ids) for name, run in engines.items()}
        name = f"{short_name(source)} {batch} × {tokens}"
        figures = {f"error % {engine}": 100 * error for engine, error in errors.items()}
        seconds = race(calls, options.seconds, own_threads=True)
        yield from with_goal(Case(name, seconds, figures=figures), "the fastest engine", 1.1)
        if theirs := [error for engine, error in errors.items() if engine.endswith("int8")]:
            ratio = errors[OURS] / min(theirs)
            yield Goal(f"{name}: error against the best int8 engine's", ratio, 0.5, at_most=True)


@torch.no_grad()
def _hidden_states(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(ids).last_hidden_state
