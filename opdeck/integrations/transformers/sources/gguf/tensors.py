"""Maps a GGUF file's tensors to the parameters of a causal language model.

Fused tensors, as the converter's `--fuse-qkv` and `--fuse-gate-up-exps` write them, are split or
kept as the model needs. A bias that the file omits is zero. Any other mismatch is an error.

No weight is rounded again to fit the model, so some take more memory than in the file. Experts'
gate and up projections of different block types are widened to one that holds both, and Qwen3.5's
`ssm_out` gets fp32 scales if its columns are permuted.
"""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Mapping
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
    """The placement of each entry of the model's state dict. A tied head has none."""
    gguf = require("gguf", "gguf")
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(numbers[architecture.name], 1)
    rules = [*architecture.tensors(model.config).items(), *_IN_ANY_MODEL.items()]
    tensors = dict(model.named_parameters(remove_duplicate=False))
    computed = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    buffers = model.named_buffers(remove_duplicate=False)
    tensors |= {name: buffer for name, buffer in buffers if name not in computed}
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
        transposed = tensor.dim() == 3 and is_transposed(module) and key in matrix_names(module)
        shape = tuple(tensor.mT.shape if transposed else tensor.shape)
        found[name] = Placement(_with_prefix(stored, prefix), shape, transposed)
    return found


def _with_prefix(stored: Stored, prefix: str) -> Stored:
    otherwise = stored.otherwise and _with_prefix(stored.otherwise, prefix)
    names = tuple(prefix + name for name in stored.names)
    return dataclasses.replace(stored, names=names, otherwise=otherwise)


def tensor_readers(
    file: GgufFile, model: "PreTrainedModel", consumed: set[str]
) -> dict[str, Callable[[], Tensor]]:
    """A function that reads each parameter, after checking the names and shapes of all tensors.

    `consumed` names the file's tensors that are not parameters.
    """
    places = placements(file.architecture, model)
    wanted: dict[str, Shape] = {}
    for name, place in places.items():
        if (other := place.stored.otherwise) and other.names[0] in file.tensors:
            places[name] = place._replace(stored=other)
        wanted |= places[name].tensors
    tensors = _WantedTensors(file, wanted, consumed)
    for place in places.values():
        for name in place.stored.names:
            if name not in tensors and place.stored.default is None:
                raise ValueError(f"it holds no tensor {name}")
    return {name: functools.partial(_read, tensors, place) for name, place in places.items()}


class _WantedTensors:
    """A file's tensors in the shapes that are wanted, with the fused ones taken apart."""

    def __init__(self, file: GgufFile, wanted: Mapping[str, Shape], consumed: set[str]) -> None:
        self._file, self.read_joined = file, file.read_joined
        self._runs: dict[str, tuple[str, range]] = {}  # for a part: the whole, and its rows there
        for name in sorted(file.tensors.keys() - wanted.keys() - consumed):
            stem = name.rpartition(".")[0].rpartition(".")[2]
            parts = [name.replace(stem, part) for part in _FUSED.get(stem, ())]
            if not parts or any(part not in wanted or part in self for part in parts):
                raise ValueError(f"the model has no place for its tensor {name}")
            rows = range(0)
            for part in parts:
                rows = range(rows.stop, rows.stop + wanted[part][0])
                self._runs[part] = name, rows
            self._check_shape(name, (rows.stop, *wanted[parts[0]][1:]))
        for name in sorted(wanted.keys() & file.tensors.keys()):
            self._check_shape(name, wanted[name])

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors or name in self._runs

    def read(self, name: str, order: Tensor | None = None) -> Tensor:
        if name not in self._runs:
            return self._file.read(name, order)
        whole, run = self._runs[name]
        rows = torch.arange(run.start, run.stop, device="cpu")
        return self._file.read(whole, rows if order is None else rows[order])

    def _check_shape(self, name: str, shape: Shape) -> None:
        """Allows for llama.cpp's tools, which drop leading dimensions of size one."""
        found = self._file.tensors[name].shape
        if (1,) * (len(shape) - len(found)) + found != shape:
            raise ValueError(f"its tensor {name} has shape {list(found)}, and not {list(shape)}")


def _read(tensors: _WantedTensors, place: Placement) -> Tensor:
    stored = place.stored
    if stored.default is not None and stored.names[0] not in tensors:
        return torch.full(place.shape, stored.default)
    values = stored.read(tensors, place.shape)
    if stored.values and values.isnan().any():
        raise ValueError(f"its tensor {stored.names[0]} has values that the model cannot hold")
    needs_transposing = place.is_transposed and not isinstance(values, QuantizedWeight)
    return values.mT.contiguous() if needs_transposing else values
