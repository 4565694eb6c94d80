"""A model's GGUF keys and tensors."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.integrations.transformers.sources.gguf.tensors import placements
from opdeck.quantization.formats.gguf.header import Header, Value
from opdeck.quantization.formats.gguf.settings.model import write_settings
from opdeck.quantization.formats.gguf.settings.part import Writing
from opdeck.quantization.formats.gguf.stored import Stored
from opdeck.quantization.formats.gguf.writing.container import Entry, as_stored, write_file
from opdeck.quantization.formats.gguf.writing.limits import check_limits, is_block_matrix
from opdeck.quantization.formats.gguf.writing.tensors import (
    Encoding,
    Rounding,
    choose_encoding,
    encode,
)

from .checking import require_same_model
from .decoder import decoder_of
from .tokenizer import TokenizerSource, find_tokenizer, tokenizer_keys

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# llama.cpp's name for a file in which most weights have that type, where it is not the type's.
_FILE_TYPES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}


# The tensors that each parameter became, by its name in the model.
Written = dict[str, list[Entry]]
# Gets a parameter's name and a matrix in the file's layout. Returns it, or a quantized version.
Fitter = Callable[[str, Tensor], Tensor]


class Contents:
    """What a model's file will hold. Creating it checks the model, but reads no weight."""

    def __init__(self, model: "PreTrainedModel", tokenizer: TokenizerSource) -> None:
        require("gguf", "gguf")
        self._decoder = decoder = decoder_of(model)
        architecture = decoder.architecture
        self._places = placements(architecture, decoder.empty)
        shapes = {n: shape for place in self._places.values() for n, shape in place.tensors.items()}
        writing = Writing(decoder.empty.config, shapes)
        write_settings(architecture.settings, writing)
        check_limits(architecture.name, writing.keys, shapes)
        self._factors = writing.tensors
        self._shapes = shapes | {name: tuple(each.shape) for name, each in self._factors.items()}
        keys: dict[str, Value] = {"general.architecture": architecture.name}
        keys |= {f"{architecture.name}.{key}": as_stored(v) for key, v in writing.keys.items()}
        require_same_model(decoder.empty, keys, self._shapes, self._factors)
        vocabulary = tokenizer_keys(model, find_tokenizer(model, tokenizer))
        self._metadata = keys | {key: as_stored(value) for key, value in vocabulary.items()}

    def keeps_codes(self) -> set[str]:
        """The parameters that would keep their codes in the file, if they were quantized."""
        return {
            self._decoder.own_names[name]
            for name, place in self._places.items()
            if type(place.stored) is Stored
            and place.stored.columns is None
            and all(is_block_matrix(*each) for each in place.tensors.items())
        }

    def write(self, path: Path, fit: Fitter | None) -> Written:
        """Passes over the weights twice, since a file lists all the types before any data."""
        encodings, fitted = {}, {}
        for name, values, parameter in self._tensors():
            if not is_block_matrix(name, values.shape):
                encodings[name] = Encoding("F32")
                continue
            if fit and (weight := fit(parameter, values)) is not values:
                values = fitted[name] = weight
            encodings[name] = choose_encoding(values)
        entries = {name: Entry(self._shapes[name], each.kind) for name, each in encodings.items()}
        metadata = self._metadata | _summary(entries)
        write_file(path, metadata, entries, self._encoded(encodings, fitted))
        written = Header(path)
        found = {name: Entry(each.shape, each.kind) for name, each in written.tensors.items()}
        if (written.metadata, found) != (metadata, entries):
            raise ValueError("the file does not read back with the keys and tensors that it got")
        if again := [name for name, each in encodings.items() if each.rounding is Rounding.VALUES]:
            warnings.warn(
                f"no GGUF type holds the codes of {len(again)} weights, such as {again[0]}, so "
                "they are rounded again, to Q8_0",
                stacklevel=1,
            )
        return {
            self._decoder.own_names[name]: [entries[each] for each in place.stored.names]
            for name, place in self._places.items()
        }

    def _tensors(self) -> Iterator[tuple[str, Tensor, str]]:
        """Each tensor's name in the file, its values, and the name of its parameter."""
        for name, factors in self._factors.items():
            yield name, factors, ""
        for name, place in self._places.items():
            values = self._decoder.parameters[name].detach()
            if values.is_meta:
                raise ValueError(f"{name} is offloaded or empty")
            if place.is_transposed and name not in self._decoder.transposed:
                values = values.mT
            for stored, tensor in zip(place.stored.names, place.stored.write(values), strict=True):
                yield stored, tensor, self._decoder.own_names[name]

    def _encoded(
        self, encodings: Mapping[str, Encoding], fitted: Mapping[str, Tensor]
    ) -> Iterator[Tensor]:
        for name, values, _ in self._tensors():
            try:
                yield encode(fitted.get(name, values), encodings[name])
            except ValueError as error:
                raise ValueError(f"its tensor {name} {error}") from None


def _summary(entries: Mapping[str, Entry]) -> dict[str, Value]:
    """The descriptive keys that other programs display."""
    gguf = require("gguf", "gguf")
    weights: Counter[str] = Counter()
    for entry in entries.values():
        weights[entry.kind] += torch.Size(entry.shape).numel()
    kind = weights.most_common(1)[0][0]
    name = "ALL_F32" if kind == "F32" else f"MOSTLY_{_FILE_TYPES.get(kind, kind)}"
    keys: dict[str, Value] = {"general.type": "model"}
    keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    if name in gguf.LlamaFileType.__members__:
        keys["general.file_type"] = int(gguf.LlamaFileType[name])
    return keys
