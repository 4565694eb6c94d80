"""A GGUF file's tensors as the parameters of a causal language model."""

import dataclasses
import fnmatch
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.nn.layers import is_transposed, matrix_names
from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.settings.part import Shape
from opdeck.quantization.formats.gguf.stored import Stored, named
from opdeck.quantization.weight import QuantizedWeight

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The `gguf` package lacks these for some architectures.
_IN_ANY_MODEL = {
    "lm_head.weight": named("output.weight"),
    "*experts.down_proj": named("ffn_down_exps.weight"),
    "*experts.gate_up_proj": Stored(
        ("ffn_gate_exps.weight", "ffn_up_exps.weight"), otherwise=named("ffn_gate_up_exps.weight")
    ),
}
# A file may have one tensor with the rows of several.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class Placement(NamedTuple):
    """Where a parameter or a buffer is in a file."""

    stored: Stored  # with the full names of its tensors
    shape: Shape  # with a row for each output
    is_transposed: bool  # in float, its module holds it with a row for each input

    @property
    def tensors(self) -> dict[str, Shape]:
        return dict(zip(self.stored.names, self.stored.shapes(self.shape), strict=True))


def placements(architecture: Architecture, model: "PreTrainedModel") -> dict[str, Placement]:
    """By the names in the model's state dict. A tied head has none."""
    gguf = require("gguf", "gguf")
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(numbers[architecture.name], 1)
    rules = [*architecture.tensors(model.config).items(), *_IN_ANY_MODEL.items()]
    tensors = dict(model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        for key, buffer in module.named_buffers(recurse=False):
            if key not in module._non_persistent_buffers_set:
                tensors[f"{path}.{key}"] = buffer
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]

    found = {}
    for name, tensor in tensors.items():
        in_layer = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
        prefix, short = (f"blk.{in_layer[1]}.", in_layer[2]) if in_layer else ("", name)
        stored = next((rule for key, rule in rules if fnmatch.fnmatchcase(short, key)), Stored())
        if not stored.names:
            known = table.get_name(
                f"model.layers.0.{short}" if prefix else name, (".weight", ".bias")
            )
            if known is None:
                raise ValueError(f"GGUF's {architecture.name} has no tensor for {name}")
            stored = dataclasses.replace(stored, names=(known.removeprefix("blk.0."),))
        if name.endswith(".bias"):  # llama.cpp's biases are optional one by one
            stored = dataclasses.replace(stored, default=0.0)
        path, _, key = name.rpartition(".")
        module = model.get_submodule(path)
        turned = tensor.dim() == 3 and is_transposed(module) and key in matrix_names(module)
        shape = tuple(tensor.mT.shape if turned else tensor.shape)
        found[name] = Placement(_with_prefix(stored, prefix), shape, turned)
    return found


def _with_prefix(stored: Stored, prefix: str) -> Stored:
    otherwise = stored.otherwise and _with_prefix(stored.otherwise, prefix)
    names = tuple(prefix + name for name in stored.names)
    return dataclasses.replace(stored, names=names, otherwise=otherwise)


def read_tensors(file: GgufFile, model: "PreTrainedModel", spent: set[str]) -> dict[str, Tensor]:
    """`spent` has the tensors that are no parameters. All must fit before any is read."""
    places, wanted = placements(file.architecture, model), {}
    for name, place in places.items():
        if (other := place.stored.otherwise) and other.names[0] in file.tensors:
            places[name] = place._replace(stored=other)
        wanted |= places[name].tensors
    runs = _find_fused(file, wanted)
    _check_fit(file, places, wanted, runs, spent)

    def read(name: str, order: Tensor | None) -> Tensor:
        if name not in runs:
            return file.read(name, order)
        fused, start = runs[name]
        rows = torch.arange(wanted[name][0], device="cpu") if order is None else order
        return file.read(fused, start + rows)

    state = {}
    for name, (stored, shape, turned) in places.items():
        if stored.default is not None and stored.names[0] not in file.tensors.keys() | runs.keys():
            state[name] = torch.full(shape, stored.default)
            continue
        values = stored.read(read, shape)
        if stored.values and values.isnan().any():
            raise ValueError(f"its tensor {stored.names[0]} has values that the model cannot hold")
        needs_turning = turned and not isinstance(values, QuantizedWeight)
        state[name] = values.mT.contiguous() if needs_turning else values
    return state


def _find_fused(file: GgufFile, wanted: Mapping[str, Shape]) -> dict[str, tuple[str, int]]:
    """For each tensor that is part of another: that one, and its first row there."""
    runs = {}
    for name in sorted(file.tensors.keys() - wanted.keys()):
        stem = name.rpartition(".")[0].rpartition(".")[2]
        parts = [name.replace(stem, part) for part in _FUSED.get(stem, ())]
        if parts and all(part in wanted and part not in file.tensors for part in parts):
            rows = 0
            for part in parts:
                runs[part] = name, rows
                rows += wanted[part][0]
            _check_shape(file, name, (rows, *wanted[parts[0]][1:]))
    return runs


def _check_fit(
    file: GgufFile,
    places: Mapping[str, Placement],
    wanted: Mapping[str, Shape],
    runs: Mapping[str, tuple[str, int]],
    spent: set[str],
) -> None:
    if unplaced := file.tensors.keys() - {*wanted, *spent, *(name for name, _ in runs.values())}:
        raise ValueError(f"the model has no place for its tensor {min(unplaced)}")
    for place in places.values():
        for name in place.stored.names:
            if name in file.tensors:
                _check_shape(file, name, wanted[name])
            elif name not in runs and place.stored.default is None:
                raise ValueError(f"it holds no tensor {name}")


def _check_shape(file: GgufFile, name: str, shape: Shape) -> None:
    """llama.cpp's tools drop leading dimensions of one."""
    found = file.tensors[name].shape
    if (1,) * (len(shape) - len(found)) + found != shape:
        raise ValueError(f"its tensor {name} has shape {list(found)}, and not {list(shape)}")
