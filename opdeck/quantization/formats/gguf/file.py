"""A GGUF file's architecture, vocabulary and tensors, under the file's own names."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.quantization.formats.codes import as_int8

from .architecture import Architecture
from .blocks import READERS
from .header import Header
from .keys import Keys
from .vocabulary import Vocabulary

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The other keys that change what llama.cpp computes. Publishers add harmless ones of any name.
_FOREIGN_PREFIXES = ("adapter.", "prism.", "xielu.")


class GgufFile:
    def __init__(self, path: Path, architectures: Sequence[Architecture]) -> None:
        self.path, self._gguf, self._architectures = path, require("gguf", "gguf"), architectures
        with self.naming_errors():
            self._header = Header(path)
        self.metadata, self.tensors = self._header.metadata, self._header.tensors

    @property
    def named_architectures(self) -> list[Architecture]:
        """The known ones that have the name which the file states."""
        stated = self.metadata.get("general.architecture")
        return [each for each in self._architectures if each.name == stated]

    @functools.cached_property
    def architecture(self) -> Architecture:
        """It refuses a file that is not one whole model of a known architecture."""
        general = Keys(self.metadata, "general.")
        name = general.get("architecture", str)
        if not (named := self.named_architectures):
            known = ", ".join(sorted({each.name for each in self._architectures}))
            raise ValueError(f"its architecture is {name!r}, and opdeck reads {known}")
        general.only("type", "model")
        if Keys(self.metadata, "split.").get("count", int, 1) > 1:
            raise ValueError("it is one of several parts; join them with llama-gguf-split --merge")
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
        return any(tensor.kind not in _FLOATS for tensor in self.tensors.values())

    def read(self, name: str, order: Tensor | None = None) -> Tensor:
        """Floats, or a `QuantizedWeight`. `order` rearranges the first dimension."""
        shape, kind, *_ = self.tensors[name]
        stored = self._header.read(name)
        if kind in _FLOATS:
            values = stored.view(_FLOATS[kind]).view(shape)
            return values if order is None else values[order]
        if len(shape) == 1:
            raise ValueError(f"its tensor {name} is a vector of {kind}, and not of floats")
        rows = stored.view(*shape[:-1], -1)
        rows = rows if order is None else rows[order]
        if rows.dim() == 3:
            return torch.stack([self._matrix(matrix, kind) for matrix in rows])
        return self._matrix(rows, kind)

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """For a block that reads the file, whose contents may be anything."""
        try:
            yield
        except (ValueError, LookupError, TypeError, RuntimeError, ArithmeticError) as error:
            cause = error if type(error) is ValueError else repr(error)
            raise ValueError(f"{self.path} is damaged or unsupported: {cause}") from error

    def _matrix(self, rows: Tensor, kind: str) -> Tensor:
        number = self._gguf.GGMLQuantizationType[kind]
        if kind in READERS:
            return READERS[kind](rows.unflatten(1, (-1, self._gguf.GGML_QUANT_SIZES[number][1])))
        pieces = (self._gguf.dequantize(piece.numpy(), number) for piece in rows.split(4096))
        return torch.cat([as_int8(torch.from_numpy(piece), f"GGUF's {kind}") for piece in pieces])
