"""Finds a model's files, and says which of them is damaged."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from opdeck._utils.errors import is_interruption
from opdeck._utils.imports import require

from .weight_files import CONFIG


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


@contextlib.contextmanager
def naming_damage(source: str) -> Iterator[None]:
    """Names the damaged file in the block's errors, which the libraries seldom do."""
    safetensors = require("safetensors", "transformers")
    try:
        yield
    except (safetensors.SafetensorError, json.JSONDecodeError, UnicodeError, KeyError) as error:
        pattern = "*.safetensors" if isinstance(error, safetensors.SafetensorError) else "*.json"
        damaged = [path for path in sorted(Path(source).glob(pattern)) if is_damaged(path)]
        if error.args in (("weight_map",), ("metadata",)):
            damaged = [Path(source, "model.safetensors.index.json")]
        if not damaged and isinstance(error, (KeyError, UnicodeError)):
            raise
        raise ValueError(f"{damaged[0] if damaged else source} is damaged: {error}") from error
    except OSError as error:
        if type(error) is OSError and "file named" in str(error):
            raise FileNotFoundError(str(error)) from None
        raise


def require_readable_config(source: str) -> None:
    """Says why a folder's `config.json` cannot be read, which transformers' errors do not."""
    if (path := Path(source, CONFIG)).is_file():
        try:
            json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise OSError(
                f"{path} is not valid JSON in UTF-8 without a byte-order mark: {error}"
            ) from None
    elif Path(source, "adapter_config.json").is_file():
        raise FileNotFoundError(
            f"{source} holds only an adapter: load its base model, and then add the adapter with "
            "peft's PeftModel.from_pretrained, or with the command's --adapter"
        )
    elif Path(source).is_dir():
        raise FileNotFoundError(f"{source} holds no model: it has no {CONFIG} and no GGUF file")


def tensor_names(path: str | Path) -> list[str]:
    """Opens the file for numpy: torch would map it writable, for which Windows commits memory."""
    with require("safetensors", "transformers").safe_open(path, "numpy") as file:
        return file.keys()


def is_damaged(path: Path) -> bool:
    """Whether it is an unreadable safetensors file, or an unreadable or empty JSON file."""
    try:
        if path.suffix == ".safetensors":
            tensor_names(path)
        return path.suffix == ".json" and not json.loads(path.read_text(encoding="utf-8"))
    except Exception as error:
        if is_interruption(error):
            raise
        return True
