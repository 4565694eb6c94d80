"""Copies of modules to experiment on, which share nothing that an experiment changes."""

from typing import Any

from torch import nn


def skeleton(module: nn.Module) -> Any:
    """A copy in evaluation mode and without hooks, whose tensors and children can be replaced."""
    twin: Any = object.__new__(type(module))
    vars(twin).update(vars(module), **vars(nn.Module().eval()))
    vars(twin).pop("_compiled_call_impl", None)
    twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
    twin._modules = {name: m if m is None else skeleton(m) for name, m in module._modules.items()}
    return twin


def outline(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that differ only in their values, and so need only one experiment."""
    own = {n: v for n, v in vars(module).items() if not n.startswith("_") and n != "layer_idx"}
    plain = (bool, int, float, str, tuple, type(None))
    settings = {n: v if isinstance(v, plain) else id(v) for n, v in own.items()}
    shapes = [tensor.shape for tensor in (*module.parameters(False), *module.buffers(False))]
    return type(module), repr((settings, shapes, list(module._modules)))
