"""What the planner needs to know about torch's and transformers' plain layers."""

from typing import Any

from torch import nn

from opdeck._utils.tensors import is_conv1d


class UnknownLayout(ValueError):
    """The model cannot be split with certainty."""


def is_linear(module: object) -> bool:
    """A subclass, or a weight that is computed or quantized, might not survive slicing."""
    kind = type(module)
    is_falcons = kind.__name__ == "FalconLinear" and kind.__module__.startswith("transformers.")
    return (kind is nn.Linear or is_conv1d(module) or is_falcons) and has_plain_weight(module)


def has_plain_weight(module: Any) -> bool:
    return type(module._parameters.get("weight")) is nn.Parameter


def output_dim(linear: nn.Module) -> int:
    """The dimension of the weight that runs over the outputs."""
    return int(is_conv1d(linear))


def features(linear: Any) -> tuple[int, int]:
    """How many inputs and outputs."""
    dim = output_dim(linear)
    return linear.weight.shape[1 - dim], linear.weight.shape[dim]


def is_experts(module: Any) -> bool:
    """transformers' ExpertsInterface sets these, and with them says what the module computes."""
    is_declared = vars(module).keys() >= {"has_gate", "has_bias", "is_transposed", "num_experts"}
    return (
        is_declared
        and hasattr(type(module).forward, "__wrapped__")
        and not any(map(vars(module).get, ("has_post_expert_norm", "_is_expert_parallel")))
        and next(module.buffers(), None) is None
        and all(
            type(p) is nn.Parameter and "." not in name and len(p) == module.num_experts
            for name, p in module.named_parameters()
        )
    )


def set_size(layer: Any, dim: int | None, size: int) -> None:
    """Sets the attribute that goes with that dimension of the weight, or with None the bias."""
    if isinstance(layer, nn.Embedding):
        names = ("num_embeddings", "embedding_dim")
    elif "has_gate" in vars(layer):
        names = ("num_experts", "")
    else:
        names = ("nx", "nf") if is_conv1d(layer) else ("out_features", "in_features")
    setattr(layer, names[output_dim(layer) if dim is None else dim], size)


def holders_of_parameters(model: nn.Module) -> dict[Any, list[tuple[nn.Module, str]]]:
    holders: dict[Any, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(parameter, []).append((module, name))
    return holders


def find(module: nn.Module, path: str) -> Any:
    """The attribute at a dotted path, or None."""
    found: object = module
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)
    return found


def owner_of(module: nn.Module, path: str) -> tuple[Any, str]:
    parent, _, name = path.rpartition(".")
    return find(module, parent), name
