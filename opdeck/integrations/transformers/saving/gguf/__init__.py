"""Writes a transformers model and its tokenizer as a GGUF file."""

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck._utils.files import atomic_write
from opdeck._utils.imports import require
from opdeck.inject.families.registry import GGUF_ARCHITECTURES
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.integrations.transformers.sources.gguf.settings import settings_of
from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.header import TensorInfo, Value
from opdeck.quantization.formats.gguf.writing.container import Entry, as_stored, write_file
from opdeck.quantization.formats.gguf.writing.tensors import (
    Encoding,
    Rounding,
    choose_encoding,
    encode,
)

from .checking import require_same_model
from .decoder import decoder_of, empty_model
from .rope import rope_contents
from .settings import settings_keys
from .tensors import Stored, stored_tensors
from .tokenizer import find_tokenizer, tokenizer_keys

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# llama.cpp's name for a file in which most weights have that type, where it is not the type's.
_FILE_TYPES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
# llama.cpp takes these matrices in fp32 only, as it does vectors, or keeps them so.
_IN_FP32 = ("norm.weight", ".bias", "conv.weight", "conv1d.weight", "ffn_gate_inp.weight")


def save_gguf(
    model: "PreTrainedModel",
    path: Path,
    tokenizer: "PreTrainedTokenizerBase | str | os.PathLike[str] | None" = None,
) -> None:
    with _refusing(model), torch.no_grad():
        contents = Contents(model, tokenizer)
        with atomic_write(path) as draft:
            contents.write(draft)


def require_writable(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> None:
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


class Contents:
    """A file's keys and tensors. It is checked as it is made, which reads no weight."""

    def __init__(
        self,
        model: "PreTrainedModel",
        tokenizer: "PreTrainedTokenizerBase | str | os.PathLike[str] | None",
    ) -> None:
        require("gguf", "gguf")
        decoder = decoder_of(model)
        name = decoder.architecture.name
        rope_keys, self._factors = rope_contents(decoder.empty, decoder.architecture)
        settings = settings_keys(decoder.config, decoder.architecture) | rope_keys
        keys: dict[str, Value] = {"general.architecture": name, "general.type": "model"}
        keys |= {f"{name}.{key}": value for key, value in settings.items()}
        self.metadata = {key: as_stored(value) for key, value in keys.items()}
        self.tensors = stored_tensors(decoder)
        for key, factors in self._factors.items():
            self.tensors[key] = Stored(tuple(factors.shape), factors.clone)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are for those who open a file
            read = settings_of(_Unwritten(self.metadata, self.tensors))
        stored = empty_model(recent_transformers().AutoConfig.for_model(**read))
        require_same_model(decoder.empty, stored)
        keys = tokenizer_keys(model, find_tokenizer(model, tokenizer))
        self.metadata |= {key: as_stored(value) for key, value in keys.items()}

    def write(self, path: Path) -> None:
        encodings = {name: self._choose(name) for name in self.tensors}
        entries = {name: Entry(self.tensors[name].shape, e.kind) for name, e in encodings.items()}
        metadata = self.metadata | _summary(entries)
        write_file(path, metadata, entries, lambda name: self._encode(name, encodings[name]))
        written = GgufFile(path, GGUF_ARCHITECTURES)
        found = {name: Entry(info.shape, info.kind) for name, info in written.tensors.items()}
        if (written.metadata, found) != (metadata, entries):
            raise ValueError("the gguf package did not write the keys and tensors that it was given")
        del written
        if again := [name for name, e in encodings.items() if e.rounding is Rounding.VALUES]:
            warnings.warn(
                f"no GGUF type holds the codes of {len(again)} weights, such as {again[0]}, so "
                "they are rounded again, to Q8_0",
                stacklevel=1,
            )

    def _choose(self, name: str) -> Encoding:
        values = self.tensors[name].values()
        if values.is_meta:
            raise ValueError(f"its {name} is offloaded or empty")
        if values.dim() == 1 or name.endswith(_IN_FP32):
            return Encoding("F32")
        return choose_encoding(values)

    def _encode(self, name: str, encoding: Encoding) -> Tensor:
        shape, values, order = self.tensors[name]
        try:
            rows = encode(values(), encoding)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        return rows if order is None else rows.view(shape[0], -1)[order]


class _Unwritten(GgufFile):
    """What the reader of settings would find in the file."""

    def __init__(self, metadata: dict[str, Value], tensors: Mapping[str, Stored]) -> None:
        self._architectures, self._stored, self.metadata = GGUF_ARCHITECTURES, tensors, metadata
        self.tensors = {name: TensorInfo(each.shape, "F32", 0, 0) for name, each in tensors.items()}

    def read(self, name: str, order: Tensor | None = None) -> Tensor:
        return self._stored[name].values()


def _summary(entries: Mapping[str, Entry]) -> dict[str, Value]:
    """What programs show of a file."""
    gguf = require("gguf", "gguf")
    weights: Counter[str] = Counter()
    for entry in entries.values():
        weights[entry.kind] += torch.Size(entry.shape).numel()
    kind = weights.most_common(1)[0][0]
    name = "ALL_F32" if kind == "F32" else f"MOSTLY_{_FILE_TYPES.get(kind, kind)}"
    keys: dict[str, Value] = {"general.quantization_version": gguf.GGML_QUANT_VERSION}
    if name in gguf.LlamaFileType.__members__:
        keys["general.file_type"] = int(gguf.LlamaFileType[name])
    return keys
