"""What the planner needs to know about torch's and transformers' plain layers."""

from typing import Any

from torch import nn

from opdeck._tensors import is_conv1d


class UnknownLayout(ValueError):
    """The model cannot be split with certainty."""


def is_linear(module: object) -> bool:
    """A subclass, or a weight that is computed or quantized, might not survive slicing."""
    return (type(module) is nn.Linear or is_conv1d(module)) and has_plain_weight(module)


def has_plain_weight(module: Any) -> bool:
    return type(module._parameters.get("weight")) is nn.Parameter


def output_dim(linear: nn.Module) -> int:
    """The dimension of the weight that runs over the outputs."""
    return int(is_conv1d(linear))


def features(linear: Any) -> tuple[int, int]:
    """How many inputs and outputs."""
    dim = output_dim(linear)
    return linear.weight.shape[1 - dim], linear.weight.shape[dim]


def size_attributes(linear: nn.Module) -> tuple[str, str]:
    return ("nx", "nf") if is_conv1d(linear) else ("in_features", "out_features")


def find(module: nn.Module, path: str) -> Any:
    """The attribute at a dotted path, or None."""
    found: object = module
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)
    return found


def owner_of(module: nn.Module, path: str) -> tuple[Any, str]:
    parent, _, name = path.rpartition(".")
    return find(module, parent), name
