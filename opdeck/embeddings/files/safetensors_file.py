"""Reads and writes a state dict as a safetensors file.

The safetensors library is not used, because it can neither fill a file in place nor map one that is
larger than memory, and it does not align the tables. The files are compatible in both directions,
and tests check that against the library.
"""

import errno
import json
import math
import mmap
import os
import sys
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import psutil
import torch
from torch import Tensor

from .memory import allocate, byte_pieces

FilePath = str | os.PathLike[str]

_DTYPES = {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8}
_MAX_HEADER_BYTES = 1 << 20
_LAST_TENSOR_ALIGNMENT = 128
# Without it, Linux refuses a private, writable mapping that is larger than memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_ERROR_COMMITMENT_LIMIT = 1455  # Windows' "the paging file is too small"


def header_of(tensors: Mapping[str, Tensor]) -> bytes:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    entries, start, end = {}, 0, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": codes[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text) + start) % _LAST_TENSOR_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def write(file: BinaryIO, tensors: Mapping[str, Tensor], skip: str = "") -> None:
    """`skip` names a tensor that `write_last` has already written."""
    file.seek(0)
    file.write(header_of(tensors))
    for name, tensor in tensors.items():
        if name == skip:
            file.seek(tensor.nbytes, os.SEEK_CUR)
        else:
            file.writelines(byte_pieces(tensor))


def write_last(file: BinaryIO, tensors: Mapping[str, Tensor], pieces: Iterable[Tensor]) -> None:
    """Writes the last tensor at its final offset, from pieces that are never all in memory."""
    *others, last = (tensor.nbytes for tensor in tensors.values())
    start = len(header_of(tensors)) + sum(others)
    if hasattr(os, "posix_fallocate"):  # so that a full disk is reported before the work
        os.posix_fallocate(file.fileno(), 0, start + last)
    file.seek(start)
    for piece in pieces:
        file.writelines(byte_pieces(piece))


def read(path: FilePath, mapped: bool) -> dict[str, Tensor]:
    """Raises ValueError unless the file is whole and holds only integer tensors."""
    with open(path, "rb") as file:
        entries = _read_header(file)
        if mapped:
            whole = torch.frombuffer(_map_privately(file), dtype=torch.uint8)
        tensors = {}
        for name, (dtype, shape, start, size) in entries.items():
            if mapped and size and start % dtype.itemsize == 0:
                tensors[name] = whole[start : start + size].view(dtype).view(shape)
                continue
            tensors[name] = allocate(size, "cpu").view(dtype).view(shape)
            file.seek(start)
            for piece in byte_pieces(tensors[name]):
                file.readinto(piece)
        return tensors


def _map_privately(file: BinaryIO) -> mmap.mmap:
    """Pages are shared until they are written, and the file never changes."""
    try:
        if sys.platform == "linux":
            mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        else:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        if error.errno != errno.ENOMEM and getattr(error, "winerror", 0) != _ERROR_COMMITMENT_LIMIT:
            raise
        raise OSError(
            errno.ENOMEM,
            f"cannot map {file.name}: this system counts all of its "
            f"{os.fstat(file.fileno()).st_size / 1e9:.1f} GB against its limit of memory, as any "
            "row might be written. Raise that limit; on Windows, enlarge the paging file",
        ) from None
    if sys.platform != "win32" and len(mapping) > psutil.virtual_memory().total // 2:
        mapping.madvise(mmap.MADV_RANDOM)  # reading ahead would only push out useful rows
    return mapping


def _read_header(file: BinaryIO) -> dict[str, tuple[torch.dtype, list[int], int, int]]:
    """Each tensor's dtype, shape, place in the file and size."""
    length = int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError("it is not a safetensors file of embedding tables")
    entries, end = {}, 8 + length
    try:
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = _DTYPES[entry["dtype"]], list(entry["shape"])
            if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
                raise ValueError(shape)
            size, start = math.prod(shape) * dtype.itemsize, end - 8 - length
            if entry["data_offsets"] != [start, start + size]:
                raise ValueError(entry)
            entries[name] = dtype, shape, end, size
            end += size
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("its header is damaged, or not that of embedding tables") from error
    if (actual := os.fstat(file.fileno()).st_size) != end:
        raise ValueError(f"it is damaged: it has {actual} bytes, and its header says {end}")
    return entries
