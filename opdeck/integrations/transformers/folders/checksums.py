"""The checksum and ids that opdeck keeps in a safetensors file's metadata.

Each is eight hexadecimal digits, so that it can be filled in after the file has been written. The
CRC-32 covers all that follows the header. A file that another tool has rewritten has none of them.
"""

import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from opdeck._utils.files import crc32_of_the_rest

from .finding import is_damaged

CRC = "opdeck.crc32"
SAVE_ID = "opdeck.save"  # the same in all the files of one save
CONFIG_ID = "opdeck.config"  # of the `config.json` that was saved with them
NO_ID = "0" * 8
# safetensors writes the header before the data, so it is given these placeholders.
BLANK = dict.fromkeys((CRC, SAVE_ID, CONFIG_ID), NO_ID)
_FIELD = re.compile(rb'"(opdeck\.\w+)":\s*"([0-9a-f]{8})"')
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


def fill_in(path: Path) -> None:
    """Computes the checksum and writes it over its placeholder."""
    with path.open("rb") as file:
        if _fields(file).get(CRC) != NO_ID:
            return
        checksum = crc32_of_the_rest(file)
    _write(path, {CRC: checksum})


def stamp(paths: Sequence[Path], config_id: str) -> str:
    """Marks the files as belonging to one save.

    Returns its id, which depends only on the contents.
    """
    checksums = [config_id]
    for path in paths:
        fill_in(path)
        checksums.append(read(path).get(CRC) or os.urandom(4).hex())
    save_id = id_of(" ".join(checksums))
    for path in paths:
        _write(path, {SAVE_ID: save_id, CONFIG_ID: config_id})
    return save_id


def id_of(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def read(path: Path) -> dict[str, str]:
    """The checksum and ids by key. Empty for a file that another tool has written."""
    with path.open("rb") as file:
        return _fields(file)


def verify(path: str | os.PathLike[str]) -> None:
    """Raises `ValueError` if the file is truncated or fails its checksum, where it has one."""
    with Path(path).open("rb") as file:
        if is_damaged(Path(path)):
            raise ValueError(f"{path} is damaged: it is not a whole safetensors file")
        if (checksum := _fields(file).get(CRC)) and crc32_of_the_rest(file) != checksum:
            raise ValueError(f"{path} is damaged: its tensors fail their checksum")


def _header(file: BinaryIO) -> bytes:
    size = int.from_bytes(file.read(8), "little")
    return file.read(size) if size <= _LARGEST_HEADER else b""


def _fields(file: BinaryIO) -> dict[str, str]:
    return {key.decode(): value.decode() for key, value in _FIELD.findall(_header(file))}


def _write(path: Path, values: dict[str, str]) -> None:
    with path.open("rb+") as file:
        for field in _FIELD.finditer(_header(file)):
            if value := values.get(field[1].decode()):
                file.seek(8 + field.start(2))
                file.write(value.encode())
