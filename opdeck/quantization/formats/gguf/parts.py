"""The names of GGUF files, and models that `llama-gguf-split` has split into several.

The format has no checksum, so a part of another model that has the same tensors goes unnoticed.
"""

import os
import re
from pathlib import Path

from .header import Header
from .keys import Keys

_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)


def is_gguf_name(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".gguf"


def part_names(name: str) -> list[str]:
    """The file names of all the parts if `name` is that of one part, and otherwise `[name]`."""
    if not (match := _PART_NAME.fullmatch(name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def read_parts(path: Path) -> list[Header]:
    """The headers of a whole model, in order, from the path of any of its files."""
    named = Header(path)
    keys = Keys(named.metadata, "split.")
    if (count := keys.get("count", int, 1)) <= 1:
        return [named]
    if len(names := part_names(path.name)) != count:
        raise ValueError(
            f"it is one of {count} parts, and must be named as in model-00001-of-{count:05}.gguf"
        )
    for name in names:
        if not path.with_name(name).is_file():
            raise FileNotFoundError(f"{path} is one of {count} parts, and {name} is missing")
    headers, total = [], keys.get("tensors.count", int)
    part_of: dict[str, str] = {}  # the part that has each tensor
    for number, name in enumerate(names):
        try:
            header = named if name == path.name else Header(path.with_name(name))
            _check_part(header, number, count, total, path.name)
        except ValueError as error:
            raise ValueError(f"in the part {name}, {error}") from None
        for tensor in header.tensors:
            if part_of.setdefault(tensor, name) != name:
                raise ValueError(f"the parts {part_of[tensor]} and {name} both have {tensor}")
        headers.append(header)
    if len(part_of) != total:
        raise ValueError(
            f"the parts {names[0]} to {names[-1]} have {len(part_of)} tensors, and not {total}"
        )
    return headers


def _check_part(header: Header, number: int, count: int, tensors: int, named: str) -> None:
    keys = Keys(header.metadata, "split.")
    stated = keys.get("no", int, 0), keys.get("count", int, 1)
    if stated != (number, count):
        raise ValueError(f"the header is that of part {stated[0] + 1} of {stated[1]}")
    if (stated_tensors := keys.get("tensors.count", int)) != tensors:
        raise ValueError(f"the model has {stated_tensors} tensors, and in {named} it has {tensors}")
