"""A GGUF file's architecture, vocabulary and tensors, under the file's own names."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.ops.linear.packings.layout import TILE

from .architecture import Architecture
from .keys import Keys
from .parts import read_parts
from .reading import FLOATS, Reader, Rows
from .vocabulary import Vocabulary

# Keys outside the architecture's prefix that change what llama.cpp computes. Others are ignored.
_FOREIGN_PREFIXES = ("adapter.", "prism.", "xielu.")


class GgufFile:
    """One file, or all the parts of a split one."""

    def __init__(self, path: Path, architectures: Sequence[Architecture]) -> None:
        require("gguf", "gguf")
        self.path, self._architectures, self._reader = path, architectures, Reader()
        with self.naming_errors():
            parts = read_parts(path)
        self.metadata = parts[0].metadata
        self._headers = {name: part for part in parts for name in part.tensors}
        self.tensors = {name: part.tensors[name] for name, part in self._headers.items()}

    @property
    def named_architectures(self) -> list[Architecture]:
        """The known architectures that have the file's `general.architecture` as their name."""
        stated = self.metadata.get("general.architecture")
        return [each for each in self._architectures if each.name == stated]

    @functools.cached_property
    def architecture(self) -> Architecture:
        """Raises `ValueError` unless the file is a whole model of a known architecture."""
        general = Keys(self.metadata, "general.")
        name = general.get("architecture", str)
        if not (named := self.named_architectures):
            known = ", ".join(sorted({each.name for each in self._architectures}))
            raise ValueError(f"its architecture is {name!r}, and opdeck reads {known}")
        general.only("type", "model")
        for prefix in _FOREIGN_PREFIXES:
            Keys(self.metadata, prefix).refuse_unread()
        keys = Keys(self.metadata, f"{name}.")
        passing = [each for each in named if each.applies and each.applies(keys)]
        return (passing or [each for each in named if not each.applies])[0]

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.metadata)

    @property
    def is_quantized(self) -> bool:
        return any(tensor.kind not in FLOATS for tensor in self.tensors.values())

    def read(self, name: str, order: Tensor | None = None) -> Tensor:
        """A float tensor or a `QuantizedWeight`. `order` selects from the first dimension."""
        rows, (shape, kind, *_) = self._rows(name, order), self.tensors[name]
        if kind not in FLOATS:
            return self._reader.quantized([rows])
        values = self._reader.floats(rows).view(*rows.numbers.shape, shape[-1])
        return values if order is None or len(shape) > 1 else values[order]

    def read_joined(self, names: Sequence[str], order: Tensor | None = None) -> Tensor | None:
        """Concatenates the rows of quantized matrices, or of stacks of them, as it reads them.

        `order` permutes each resulting matrix's rows. Returns None unless the tensors have the same
        block type and shape, and fill whole tiles.
        """
        infos = [self.tensors[name] for name in names]
        (kind, *other_kinds), shape = {info.kind for info in infos}, infos[0].shape
        if other_kinds or kind in FLOATS or len(shape) < 2:
            return None
        if shape[-2] % TILE or any(info.shape != shape for info in infos):
            return None
        return self._reader.quantized([self._rows(name, None) for name in names], order)

    @contextlib.contextmanager
    def reporting_to(self, on_progress: Callable[[int], object]) -> Iterator[None]:
        """Within the block, calls `on_progress` with the size of each piece that has been read."""
        before, self._reader.on_progress = self._reader.on_progress, on_progress
        try:
            yield
        finally:
            self._reader.on_progress = before

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turns whatever a malformed file raises in the block into a `ValueError` that names it."""
        try:
            yield
        except (ValueError, LookupError, TypeError, RuntimeError, ArithmeticError) as error:
            cause = error if type(error) is ValueError else repr(error)
            raise ValueError(f"{self.path} is damaged or unsupported: {cause}") from error

    def _rows(self, name: str, order: Tensor | None) -> Rows:
        shape = self.tensors[name].shape[:-1]
        numbers = torch.arange(math.prod(shape), device="cpu").view(shape)
        if order is not None and shape:
            numbers = numbers[order]
        return Rows(self._headers[name], name, numbers)
