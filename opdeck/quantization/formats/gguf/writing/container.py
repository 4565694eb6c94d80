"""Writes a GGUF file with the `gguf` package's writer, a tensor at a time."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.quantization.formats.gguf.header import Value


class Entry(NamedTuple):
    shape: tuple[int, ...]
    kind: str  # ggml's name for its type

    @property
    def nbytes(self) -> int:
        gguf = require("gguf", "gguf")
        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return math.prod(self.shape) // block * block_bytes


def as_stored(value: Value) -> Value:
    """The value as it will read back, since a file's floats have 32 bits."""
    first = value[0] if isinstance(value, list) and value else value
    return np.array(value, np.float32).tolist() if isinstance(first, float) else value


def write_file(
    path: Path,
    metadata: Mapping[str, Value],
    entries: Mapping[str, Entry],
    contents: Iterable[Tensor],
) -> None:
    """`contents` gives the bytes of each entry in turn."""
    gguf = require("gguf", "gguf")
    keys = dict(metadata)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        # llama.cpp insists on types: a single integer is unsigned, and an array's are signed.
        is_unsigned = type(value) is int and not key.startswith("general.sampling.")
        kind = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, entry in entries.items():
        kind = gguf.GGMLQuantizationType[entry.kind]
        # Given bytes as its dtype, the writer would take the shape to be in bytes too.
        writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), entry.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for each in contents:
            writer.write_tensor_data(each.numpy())
    finally:
        writer.close()
