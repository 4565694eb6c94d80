"""A GGUF file's tensors as the parameters of a causal language model."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.quantization.formats.gguf.file import GgufFile

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_EXPERTS = {"gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "down_proj": ("ffn_down_exps",)}


def read_tensors(file: GgufFile, model: "PreTrainedModel") -> dict[str, Tensor]:
    shapes = {name: p.shape for name, p in model.named_parameters(remove_duplicate=False)}
    wanted = _stored_names(file, shapes, model.config.num_hidden_layers)
    state = {}
    for parameter, names in _check_fit(file, wanted, shapes).items():
        pieces = [_read(file, name, model.config.head_dim) for name in names]
        if not pieces:  # llama.cpp's biases are optional one by one
            pieces = [torch.zeros(shapes[parameter])]
        state[parameter] = torch.cat(pieces, 1) if pieces[1:] else pieces[0]
    return state


def _stored_names(file: GgufFile, parameters: Iterable[str], layers: int) -> dict[str, list[str]]:
    gguf, architecture = require("gguf", "gguf"), file.architecture
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    table, names = gguf.get_tensor_name_map(known[architecture.name], layers), {}
    for parameter in parameters:
        if ".experts." in parameter:
            _, _, layer, *_, stack = parameter.split(".")
            names[parameter] = [f"blk.{layer}.{part}.weight" for part in _EXPERTS[stack]]
        elif architecture.has_post_attention_norm and "post_attention" in parameter:
            # The package has one name for this norm and Llama's before its feed-forward block.
            names[parameter] = [f"blk.{parameter.split('.')[2]}.post_attention_norm.weight"]
        elif parameter == "lm_head.weight":  # which the package lacks for the tied families
            names[parameter] = ["output.weight"]
        else:
            names[parameter] = [table.get_name(parameter, try_suffixes=(".weight", ".bias"))]
    return names


def _check_fit(
    file: GgufFile, wanted: dict[str, list[str]], shapes: Mapping[str, torch.Size]
) -> dict[str, list[str]]:
    """The tensors that the file has of those wanted. All must fit before any is read."""
    if unplaced := file.tensors.keys() - set(file.rope_tensors).union(*wanted.values()):
        raise ValueError(f"the model has no place for its tensor {min(unplaced)}")
    placed = {}
    for parameter, names in wanted.items():
        absent = [name for name in names if name not in file.tensors]
        if absent == ["output.weight"]:  # it is tied
            continue
        if absent and not parameter.endswith(".bias"):
            raise ValueError(f"it holds no tensor {absent[0]}")
        placed[parameter] = [] if absent else names
        shape = list(shapes[parameter])
        if names[1:]:
            shape[1] //= len(names)
        for name in placed[parameter]:
            if (found := list(file.tensors[name].shape)) != shape:
                raise ValueError(f"its tensor {name} has shape {found}, and not {shape}")
    return placed


def _read(file: GgufFile, name: str, head_size: int) -> Tensor:
    order = None
    if file.architecture.interleaves_rotary and (".attn_q." in name or ".attn_k." in name):
        # llama.cpp rotates neighbours, and transformers a head's two halves.
        rows = torch.arange(file.tensors[name].shape[0], device="cpu")
        order = rows.view(-1, head_size // 2, 2).mT.flatten()
    values = file.read(name, order)
    has_one_added = file.architecture.adds_one_to_norms and name.endswith("norm.weight")
    return values.float() - 1 if has_one_added else values
