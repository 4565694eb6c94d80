"""Perplexity on texts of several kinds."""

import inspect
import math
import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def default_texts() -> dict[str, str]:
    """Two model-written passages, and two from the running Python's own distribution."""
    from pydoc_data.topics import topics

    files = sorted(Path(__file__).with_name("texts").glob("*.txt"))
    return {
        **{path.stem: path.read_text(encoding="utf-8") for path in files},
        "manual": topics["objects"],
        "code": inspect.getsource(textwrap),
    }


@torch.no_grad()
def perplexity(model: Any, ids: Tensor) -> float:
    logits = model(ids, use_cache=False).logits[0, :-1].float()
    return math.exp(torch.nn.functional.cross_entropy(logits, ids[0, 1:]))
