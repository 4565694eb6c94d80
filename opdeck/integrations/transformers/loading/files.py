"""Finds a model's files, and says which of them is damaged."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from opdeck._utils.interrupts import is_interruption
from opdeck._utils.optional import require


def find_file(source: str, name: str) -> Path | None:
    """A file of a folder or of a hub model; the latter is downloaded if it is not cached."""
    if Path(source).is_dir():
        return path if (path := Path(source, name)).is_file() else None
    hub = require("transformers.utils.hub", "transformers")
    found = hub.cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,  # offline, the cache is all there is
    )
    return Path(found) if found else None


def find_gguf(source: str) -> Path | None:
    """For a file's path, `owner/model/name.gguf` on the hub, or a folder with only such a model."""
    path = Path(source)
    if path.is_dir():
        files = [] if (path / "config.json").exists() else sorted(path.glob("*.gguf"))
        if files[1:]:
            raise ValueError(f"{source} holds {', '.join(file.name for file in files)}: name one")
        return files[0] if files else None
    if path.is_file():
        return path
    if path.suffix.lower() != ".gguf":
        return None
    on_hub = not path.parent.exists() and re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", source)
    if on_hub and (found := find_file(*on_hub.groups())):
        return found
    raise FileNotFoundError(f"there is no file {source}")


@contextlib.contextmanager
def naming_damage(source: str) -> Iterator[None]:
    """The libraries' errors seldom say which file they are about."""
    safetensors = require("safetensors", "transformers")
    try:
        yield
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError) as error:
        damaged = [path for path in sorted(Path(source).glob("*")) if is_damaged(path)]
        if error.args in (("weight_map",), ("metadata",)):
            damaged = [Path(source, "model.safetensors.index.json")]
        if not damaged and isinstance(error, KeyError):
            raise
        raise ValueError(f"{damaged[0] if damaged else source} is damaged: {error}") from error
    except OSError as error:
        if type(error) is OSError and "file named" in str(error):
            raise FileNotFoundError(str(error)) from None
        raise


def is_damaged(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            require("safetensors", "transformers").safe_open(path, "pt")
        return path.suffix == ".json" and not json.loads(path.read_text(encoding="utf-8"))
    except Exception as error:
        if is_interruption(error):
            raise
        return True
