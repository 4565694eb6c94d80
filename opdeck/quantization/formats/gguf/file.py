"""A GGUF file's architecture, vocabulary and tensors, under the file's own names."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.ops.linear.compact import shape_of
from opdeck.ops.linear.layout import Layout
from opdeck.ops.repack.reference import repack_blocks
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.weight import from_matrix

from .architecture import Architecture
from .blocks import BLOCK_TYPES, repacking_of
from .header import Header
from .keys import Keys
from .vocabulary import Vocabulary
from .widening import NOT_FINITE, WIDENINGS, widen

# The tensors that are settings. Each divides the rotary embedding's frequencies.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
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
        has_experts = Keys(self.metadata, f"{name}.").size("expert_count", 0, least=0) > 0
        return next((each for each in named if each.has_experts == has_experts), named[0])

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.metadata)

    @property
    def rope_tensors(self) -> list[str]:
        if not self.architecture.has_rope_tensors:
            return []
        return [name for name in ROPE_TENSORS if name in self.tensors]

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
        rows = torch.arange(math.prod(shape[:-1]), device="cpu").view(shape[:-1])
        rows = rows if order is None else rows[order]
        source = stored.view(math.prod(shape[:-1]), -1)
        if kind not in BLOCK_TYPES and kind not in WIDENINGS:
            raise ValueError(f"its tensor {name} has the type {kind}, which opdeck does not read")
        scheme, bits, group_size, *plan = WIDENINGS.get(kind) or repacking_of(kind)
        layout = Layout(rows.shape[-1], shape[-1], bits, group_size)
        packed = torch.empty(*rows.shape[:-1], *shape_of(layout, scheme), dtype=torch.uint8)
        for numbers, tiles in zip(
            rows.view(-1, rows.shape[-1]), packed.view(-1, *packed.shape[-2:]), strict=True
        ):
            for some, out in zip(numbers.split(2048), tiles.split(128), strict=True):
                if not plan:
                    out.copy_(widen(source[some], kind))
                elif repack_blocks(source, some, out, *plan[0]):
                    raise ValueError(NOT_FINITE)
        return from_matrix(PackedMatrix([packed], scheme.packing, layout), torch.float32)

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """For a block that reads the file, whose contents may be anything."""
        try:
            yield
        except (ValueError, LookupError, TypeError, RuntimeError, ArithmeticError) as error:
            cause = error if type(error) is ValueError else repr(error)
            raise ValueError(f"{self.path} is damaged or unsupported: {cause}") from error
