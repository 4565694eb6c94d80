"""Parses a GGUF file's metadata and table of tensors, and checks every size against the file's.

opdeck reads versions 2 and 3, little-endian. It does not use `gguf.GGUFReader`, which trusts every
count that it reads, and takes seconds over a large vocabulary.
"""

import math
import mmap
import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.imports import require

Value = int | float | bool | str | list[int] | list[float] | list[bool] | list[str]

# The `struct` format of each numeric type, by its number in the file.
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# These limits are far above any model's needs, and keep a malformed header quick to reject.
_MAX_ENTRIES, _MAX_ITEMS, _LONGEST_STRING, _LONGEST_NAME = 2**16, 2**21, 2**26, 2**16


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in torch's order
    kind: str  # ggml's name for its type
    offset: int  # from the end of the header
    nbytes: int


def has_magic_bytes(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _identity(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class Header:
    """The parsed header of one file. The file is neither kept open nor mapped."""

    def __init__(self, path: Path) -> None:
        if not has_magic_bytes(path):
            raise ValueError("it does not begin with GGUF's magic bytes")
        with path.open("rb") as file:
            self._path, self._identity = path.absolute(), _identity(file)
            self._map, self._at = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 4
        with self._map:
            self._parse()

    def mapped(self, name: str, start: int, end: int) -> Tensor:
        """Maps a range of a tensor's bytes, to copy from. The mapping ends with the result."""
        first = self._start + self.tensors[name].offset + start
        before = first % mmap.ALLOCATIONGRANULARITY
        with self._path.open("rb") as file:
            if _identity(file) != self._identity:
                raise ValueError(f"{self._path.name} has changed since its header was read")
            # torch warns of a buffer that cannot be written to.
            window = mmap.mmap(
                file.fileno(), before + end - start, access=mmap.ACCESS_COPY, offset=first - before
            )
        return torch.frombuffer(window, dtype=torch.uint8, offset=before)

    def _parse(self) -> None:
        (version,) = self._unpack("I", "its version")
        if version not in (2, 3):
            is_swapped = version in (2 << 24, 3 << 24)
            cause = "the other byte order" if is_swapped else f"GGUF version {version}"
            raise ValueError(f"it has {cause}")
        tensor_count = self._count("its number of tensors", _MAX_ENTRIES)
        self.metadata: dict[str, Value] = {}
        for _ in range(self._count("its number of keys", _MAX_ENTRIES)):
            key = self._string("a key", _LONGEST_NAME)
            if key in self.metadata:
                raise ValueError(f"it has the key {key!r} twice")
            self.metadata[key] = self._value(key)
        self.tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._string("a tensor's name", _LONGEST_NAME)
            if name in self.tensors:
                raise ValueError(f"it has the tensor {name!r} twice")
            self.tensors[name] = self._tensor(name)
        self._start = self._check_layout()

    def _check_layout(self) -> int:
        """Returns where the data starts. Tensors must be consecutive, as llama.cpp requires."""
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"general.alignment is {alignment!r:.40}, not a power of two")
        start, expected = self._at + -self._at % alignment, 0
        for name, tensor in self.tensors.items():
            if tensor.offset != expected:
                raise ValueError(f"its tensor {name} is at {tensor.offset}, and not at {expected}")
            if (end := start + tensor.offset + tensor.nbytes) > len(self._map):
                raise ValueError(
                    f"its tensor {name} of shape {list(tensor.shape)} would end at byte {end}, "
                    f"and the file has {len(self._map)}"
                )
            expected += tensor.nbytes + -tensor.nbytes % alignment
        return start

    def _tensor(self, name: str) -> TensorInfo:
        gguf, what = require("gguf", "gguf"), f"its tensor {name}"
        (rank,) = self._unpack("I", what)
        if not 1 <= rank <= 4:
            raise ValueError(f"{what} has {rank} dimensions")
        *sizes, number, offset = self._unpack(f"{rank}QIQ", what)
        if number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{what} has type {number}, which the gguf package does not know")
        kind, shape = gguf.GGMLQuantizationType(number), tuple(reversed(sizes))
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block:
            raise ValueError(f"{what} has shape {list(shape)}, which {kind.name} cannot hold")
        return TensorInfo(shape, kind.name, offset, math.prod(shape) // block * block_bytes)

    def _value(self, key: str) -> Value:
        (kind,) = self._unpack("I", key)
        if kind == _STRING:
            return self._string(key, _LONGEST_STRING)
        if kind in _NUMBERS:
            return self._unpack(_NUMBERS[kind], key)[0]
        if kind == _ARRAY:
            (kind,) = self._unpack("I", key)
            count = self._count(f"the length of {key}", _MAX_ITEMS)
            if kind == _STRING:
                return self._strings(key, count)
            if kind in _NUMBERS:
                return list(self._unpack(f"{count}{_NUMBERS[kind]}", key))
        raise ValueError(f"{key} has values of type {kind}")

    def _strings(self, key: str, count: int) -> list[str]:
        """Reads an array of strings. This dominates the parsing time, so `_string` is inlined."""
        data, at, strings = self._map, self._at, []
        end = min(len(data), at + _LONGEST_STRING)
        for _ in range(count):
            start = at + _LENGTH.size
            if start > end or (at := start + _LENGTH.unpack_from(data, at)[0]) > end:
                raise ValueError(f"the {count} strings of {key} would end beyond byte {end}")
            strings.append(data[start:at].decode(errors="surrogateescape"))
        self._at = at
        return strings

    def _string(self, what: str, longest: int) -> str:
        length = self._count(f"the length of {what}", longest)
        return self._unpack(f"{length}s", what)[0].decode(errors="replace")

    def _count(self, what: str, most: int) -> int:
        (count,) = self._unpack("Q", what)
        if count > (most := min(most, len(self._map) - self._at)):
            raise ValueError(f"{what} is {count}, and can be at most {most}")
        return count

    def _unpack(self, layout: str, what: str) -> tuple:
        start, self._at = self._at, self._at + struct.calcsize(f"<{layout}")
        if self._at > len(self._map):
            raise ValueError(f"it ends within {what}")
        return struct.unpack_from(f"<{layout}", self._map, start)
