"""Writes a transformers model and its tokenizer as a GGUF file.

A file is written only if its keys read back as the model's configuration (checking.py), and its
vocabulary as the tokenizer. It is written beside its name, as `.NAME.*.partial`, and then renamed.
"""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from opdeck._utils.files import atomic_write
from opdeck.quantization.formats.gguf.parts import part_names

from .contents import Contents, Fitter, Written
from .tokenizer import TokenizerSource

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save_gguf(
    model: "PreTrainedModel", path: Path, tokenizer: TokenizerSource, fit: Fitter | None = None
) -> Written:
    check_name(path)
    with _refusing(model), torch.no_grad():
        contents = Contents(model, tokenizer)
        path.parent.mkdir(parents=True, exist_ok=True)
        # A link, as in the hub's cache, is replaced, and the file that it names stays.
        with atomic_write(path, follows_link=False) as draft:
            return contents.write(draft, fit)


def check_name(path: Path) -> None:
    """Rejects the name of a split model's part, whose replacement would break the other parts."""
    if len(part_names(path.name)) > 1:
        raise ValueError(f"{path} is named as a part of a split model, and opdeck writes one file")


def inspect_gguf(model: "PreTrainedModel", tokenizer: TokenizerSource) -> Contents:
    """Runs all of `save_gguf`'s checks that need no weights, so the model may be empty."""
    with _refusing(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save will give them
        return Contents(model, tokenizer)


@contextlib.contextmanager
def _refusing(model: "PreTrainedModel") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot write this {type(model).__name__} as GGUF: {error}") from error
