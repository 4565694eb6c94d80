"""Reads a float transformers checkpoint one tensor, or one slice of it, at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opdeck._optional import require

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# Older checkpoints' names for a layer norm's parameters.
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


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


class FloatCheckpoint:
    def __init__(self, source: str) -> None:
        self._source = source
        self._files: dict[str, Path] = {}
        for path in self._shards():
            with self._open(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def read(
        self, names: list[str], prefix: str, like: Tensor, dim: int | None, ranges: list[Any]
    ) -> Tensor:
        """The tensor stored under any of `names`, or its `ranges` along `dim`, typed as `like`."""
        if not (key := self._key(names, prefix)):
            raise ValueError(
                f"{self._source} holds no tensor {names[0]}. If transformers converts this "
                "checkpoint while loading, use from_pretrained and then inject_model."
            )
        # Opened anew each time: closing the file unmaps the pages that were read.
        with self._open(self._files[key]) as file:
            if dim is None:
                tensor = file.get_tensor(key).to(like.dtype, copy=True)
            else:
                whole, before = file.get_slice(key), (slice(None),) * dim
                pieces = [whole[(*before, slice(start, stop))] for start, stop in ranges]
                tensor = torch.cat(pieces, dim).to(like.dtype)
        if tensor.shape != like.shape:
            raise ValueError(
                f"{self._files[key]}: {key} has shape {list(tensor.shape)}, "
                f"but the configuration asks for {list(like.shape)}"
            )
        return tensor

    def differ(self, first: str, second: str, prefix: str) -> bool:
        """Whether both are stored, with other values. Rows from all over each stand for it."""
        samples = []
        for name in (first, second):
            if not (key := self._key([name], prefix)):
                return False
            with self._open(self._files[key]) as file:
                whole = file.get_slice(key)
                rows = whole.get_shape()[0]
                samples.append(torch.stack([whole[i] for i in range(0, rows, 1 + rows // 64)]))
        return not torch.equal(*samples)

    def _key(self, names: list[str], prefix: str) -> str:
        return next((k for name in names for k in _spellings(name, prefix) if k in self._files), "")

    def _shards(self) -> list[Path]:
        if single := find_file(self._source, _WEIGHTS):
            return [single]
        if not (index := find_file(self._source, _INDEX)):
            raise FileNotFoundError(f"{self._source} has no {_WEIGHTS} or {_INDEX}")
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{index} is damaged: {error!r}") from None
        shards = {name: find_file(self._source, name) for name in names}
        if missing := [name for name, path in shards.items() if path is None]:
            raise FileNotFoundError(f"{self._source} lacks {', '.join(missing)}")
        return [path for path in shards.values() if path]

    @staticmethod
    def _open(path: Path) -> Any:
        safetensors = require("safetensors", "transformers")
        try:
            return safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from None


def _spellings(name: str, prefix: str) -> list[str]:
    """A checkpoint of the bare model has no prefix, and one of a model with a head has."""
    names = [name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"]
    return names + [n.replace(new, old) for n in names for new, old in _OLD_NAMES.items()]
