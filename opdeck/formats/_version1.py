"""Writes a quantized model as one safetensors file, and reads that file's parts back.

The file's metadata holds the format version and a manifest: the model's class and configuration,
each quantized layer's format, and a checksum for every tensor. As all of it is in one file, one
rename replaces an earlier save, or does not.
"""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._files import replacing
from opdeck._optional import require
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.parallel import local_slices

FILE_NAME = "opdeck.safetensors"
FORMAT_VERSION = 1


def save_model(model: nn.Module, folder: str | os.PathLike[str]) -> Path:
    """Save a quantized transformers model for `load_model`, and return the file's path."""
    if not isinstance(model, require("transformers", "transformers").PreTrainedModel):
        raise TypeError("save_model takes a transformers model; save any other's state_dict()")
    if local_slices(model):
        raise ValueError("this rank holds only slices of the model; save it with tp_size=1")
    layers = {
        module.weight: (name, [module.bits, module.group_size])
        for name, module in reversed(list(model.named_modules()))
        if isinstance(module, QuantizedLinear)
    }
    if not layers:
        raise ValueError("the model has no quantized layer; save it with save_pretrained")
    state = model.state_dict()
    if odd := [name for name, tensor in state.items() if isinstance(tensor, QuantizedWeight)]:
        raise ValueError(f"the file holds only layers that inject_model quantized, not {odd[0]}")
    tensors = {name: state[name].cpu().contiguous() for name in stored_tensors(model)}
    config: Any = model.config
    generation: Any = getattr(model, "generation_config", None)
    manifest = json.dumps(
        {
            "class": type(model).__name__,
            "config": json.loads(config.to_json_string(use_diff=False)),
            "generation_config": generation and json.loads(generation.to_json_string()),
            "dtype": _dtype_name(model),
            # A computed buffer is not stored, but `.to(dtype)` may have rounded it.
            "buffer_dtypes": {name: _dtype_name(b) for name, b in model.named_buffers()},
            "layers": dict(layers.values()),
            "checksums": {name: _checksum(tensor) for name, tensor in tensors.items()},
        }
    )
    metadata = {
        "opdeck.version": str(FORMAT_VERSION),
        "opdeck.manifest": manifest,
        "opdeck.checksum": str(zlib.crc32(manifest.encode())),
    }
    path = Path(folder, FILE_NAME)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file = require("safetensors.torch", "transformers").save_file
    with replacing(path) as draft:
        save_file(tensors, draft, metadata)
    if not (config_path := path.with_name("config.json")).exists():  # tokenizers look for it
        with replacing(config_path) as draft:
            config.to_json_file(draft)
    return path


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers, as the file names them, a tied one once."""
    persistent = model.state_dict(keep_vars=True)
    stored = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, QuantizedWeight):
            name = name.removesuffix("weight") + "packed"
        if name in persistent:
            stored[name] = tensor
    return stored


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

    def tensor(self, name: str) -> Tensor:
        if name not in self._file.keys():  # noqa: SIM118 (it is no dict)
            raise self.damaged(f"it lacks the tensor {name}")
        tensor = self._file.get_tensor(name).clone()  # so that the model outlives the file
        if _checksum(tensor) != self.manifest["checksums"].get(name):
            raise self.damaged(f"the tensor {name} fails its checksum")
        return tensor

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {cause}")


def _untag_float(fields: dict[str, Any]) -> Any:
    """JSON has no infinity or NaN, so transformers writes them as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _dtype_name(owner: Any) -> str:
    return str(owner.dtype).removeprefix("torch.")


def _checksum(tensor: Tensor) -> int:
    kind = zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode())
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, kind)
