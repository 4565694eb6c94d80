"""A CRC-32 of a safetensors file's data, kept in the file's own metadata."""

import os
import re
import zlib
from pathlib import Path
from typing import BinaryIO

from ._files import is_damaged

# The library writes a header before the data, so it is given a blank to be filled in.
BLANK = {"opdeck.crc32": "0" * 8}
_FIELD = re.compile(rb'"opdeck\.crc32":\s*"([0-9a-f]{8})"')
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


def fill_in(path: Path) -> None:
    with path.open("rb+") as file:
        if field := _find(file):
            checksum = _of_the_rest(file)
            file.seek(8 + field.start(1))
            file.write(checksum)


def verify(path: str | os.PathLike[str]) -> None:
    """A file with no checksum, as after another tool has rewritten it, passes."""
    with Path(path).open("rb") as file:
        if is_damaged(Path(path)):
            raise ValueError(f"{path} is damaged: it is not a whole safetensors file")
        if (field := _find(file)) and _of_the_rest(file) != field[1]:
            raise ValueError(f"{path} is damaged: its tensors fail their checksum")


def _find(file: BinaryIO) -> re.Match[bytes] | None:
    size = int.from_bytes(file.read(8), "little")
    return _FIELD.search(file.read(size)) if size <= _LARGEST_HEADER else None


def _of_the_rest(file: BinaryIO) -> bytes:
    checksum = 0
    while piece := file.read(1 << 20):
        checksum = zlib.crc32(piece, checksum)
    return b"%08x" % checksum
