"""Writes a transformers model and its tokenizer as a GGUF file."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from opdeck._utils.files import atomic_write
from opdeck.quantization.formats.gguf.writing.container import Entry

from .contents import Contents
from .tokenizer import TokenizerSource

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save_gguf(model: "PreTrainedModel", path: Path, tokenizer: TokenizerSource) -> dict[str, Entry]:
    """It gives the shape and the type of each tensor that it wrote."""
    with _refusing(model), torch.no_grad():
        contents = Contents(model, tokenizer)
        with atomic_write(path) as draft:
            return contents.write(draft)


def require_writable(model: "PreTrainedModel", tokenizer: TokenizerSource) -> None:
    """Raises as `save_gguf` would for anything but a weight's values. The model may be empty."""
    with _refusing(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save will give them
        Contents(model, tokenizer)


@contextlib.contextmanager
def _refusing(model: "PreTrainedModel") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot write this {type(model).__name__} as GGUF: {error}") from error
