"""Reads the one-file format of release bcdf629.

The file's metadata holds the format version and a manifest: the model's class and configuration,
each quantized layer's format, and a checksum for every tensor.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.quantization.algorithms.fitting import choose_layout
from opdeck.quantization.weight import from_tiles

FILE_NAME = "opdeck.safetensors"
FORMAT_VERSION = 1


class SavedModel:
    """A saved file's manifest and tensors. Every error names the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        safetensors = require("safetensors", "transformers")
        try:
            self._file = safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise self.damaged(str(error)) from None
        metadata = self._file.metadata() or {}
        if (version := metadata.get("opdeck.version")) != str(FORMAT_VERSION):
            raise ValueError(
                f"{path} has format version {version}, and this opdeck reads {FORMAT_VERSION}"
            )
        manifest = metadata.get("opdeck.manifest", "")
        if metadata.get("opdeck.checksum") != str(zlib.crc32(manifest.encode())):
            raise self.damaged("its manifest fails its checksum")
        self.manifest = json.loads(manifest, object_hook=_untag_float)

    def state(self, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
        """`shapes` has, by module name, the rows and columns that the file does not."""
        if missing := self.manifest["checksums"].keys() - set(self._file.keys()):
            raise self.damaged(f"it lacks the tensor {min(missing)}")
        state = {name: self._tensor(name) for name in self.manifest["checksums"]}
        for name in [name.removesuffix(".packed") for name in state if name.endswith(".packed")]:
            packed = state.pop(f"{name}.packed")
            # A tied weight is stored under its first name, and listed under its linear layer's.
            schemes = (
                [self.manifest["layers"][name]]
                if name in self.manifest["layers"]
                else [
                    scheme
                    for layer, scheme in self.manifest["layers"].items()
                    if f"{layer}.packed" not in self.manifest["checksums"]
                ]
            )
            layouts = [choose_layout(*shapes[name], *s) for s in schemes] if name in shapes else []
            if not (fitting := [layout for layout in layouts if layout.shape == packed.shape]):
                raise ValueError(f"{self.path}: {name}.packed does not fit the model")
            state[f"{name}.weight"] = from_tiles(packed, fitting[0], torch.float32)
        return state

    def _tensor(self, name: str) -> Tensor:
        tensor = self._file.get_tensor(name).clone()  # so that the model outlives the file
        if _checksum(tensor) != self.manifest["checksums"].get(name):
            raise self.damaged(f"the tensor {name} fails its checksum")
        return tensor

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {cause}")


def _untag_float(fields: dict[str, Any]) -> Any:
    """JSON has no infinity or NaN, so transformers writes them as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _checksum(tensor: Tensor) -> int:
    kind = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode())
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, kind)
