"""Perplexity on texts of several kinds."""

from __future__ import annotations

import difflib
import fractions
import heapq
import inspect
import math
import random
import shlex
import statistics
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def default_texts() -> dict[str, str]:
    """Two model-written passages, and two from the running Python's own distribution."""
    from pydoc_data.topics import topics

    files = sorted(Path(__file__).with_name("texts").glob("*.txt"))
    return {
        **{path.stem: path.read_text(encoding="utf-8") for path in files},
        "manual": topics["objects"],
        "code": inspect.getsource(textwrap),
    }


def calibration_texts() -> list[str]:
    """Other pages of the manual, other sources and an essay: nothing of `default_texts`."""
    from pydoc_data.topics import topics

    pages = ("execmodel", "exceptions", "debugger", "formatstrings", "import", "comparisons")
    sources = (inspect.getsource(module) for module in (heapq, random))
    return [*(topics[page] for page in pages), *sources, heapq.__about__]


def unseen_texts() -> list[str]:
    """Essays, the manual and sources. Nothing in opdeck is tuned to them, and nothing should be."""
    from pydoc_data.topics import topics

    essays = (
        inspect.getdoc(x) or "" for x in (difflib.SequenceMatcher, difflib.Differ, statistics)
    )
    pages = (topics[page] for page in ("assignment", "customization", "typesmapping"))
    return [*essays, *pages, *map(inspect.getsource, (fractions, shlex))]


@torch.no_grad()
def perplexity(model: PreTrainedModel, ids: Tensor) -> float:
    logits = model(ids, use_cache=False).logits[0, :-1].float()
    return math.exp(torch.nn.functional.cross_entropy(logits, ids[0, 1:]))
