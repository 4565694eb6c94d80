"""What the planner needs to know about plain layers."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from opdeck.nn.layers import is_transposed_linear

from .library import model_library


class UnknownLayout(ValueError):
    """The model cannot be sharded with certainty."""


def is_linear(module: object) -> TypeGuard[nn.Module]:
    """Whether it is a plain linear layer. A subclass, or a computed or quantized weight, is not."""
    if not (isinstance(module, nn.Module) and has_plain_weight(module)):
        return False
    return type(module) is nn.Linear or model_library().is_linear(module)


def is_experts(module: nn.Module) -> bool:
    return model_library().is_experts(module)


def has_plain_weight(module: nn.Module) -> bool:
    parameters = module._parameters  # not a dict in a scripted module, so it has no `get`
    return "weight" in parameters and type(parameters["weight"]) is nn.Parameter


def output_dim(linear: nn.Module) -> int:
    """The dimension of the weight that runs over the outputs."""
    return int(is_transposed_linear(linear))


def features(linear: nn.Module) -> tuple[int, int]:
    """The numbers of input and output features."""
    shape, dim = find(linear, "weight").shape, output_dim(linear)
    return shape[1 - dim], shape[dim]


def set_size(layer: nn.Module, dim: int | None, size: int) -> None:
    """Sets the attribute that holds a dimension of the weight. None means the bias."""
    names = model_library().size_attributes(layer)
    if names is None and isinstance(layer, nn.Embedding):
        names = ("num_embeddings", "embedding_dim")
    elif names is None:
        names = ("out_features", "in_features")
    setattr(layer, names[output_dim(layer) if dim is None else dim], size)


def holders_of_parameters(model: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """Maps each parameter to the modules and names that hold it. A tied parameter has several."""
    holders: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(parameter, []).append((module, name))
    return holders


def memoryless_zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    """CPU zeros of that shape, which are all views of one element."""
    with torch.inference_mode(False):
        return torch.zeros((), dtype=dtype, device="cpu").expand(like.shape)


def find(module: nn.Module, path: str) -> Any:
    """The attribute at a dotted path, or None. A policy may name a layer, a tensor or a number."""
    found: object = module
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)
    return found


def owner_of(module: nn.Module, path: str) -> tuple[Any, str]:
    parent, _, name = path.rpartition(".")
    return find(module, parent), name


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")
