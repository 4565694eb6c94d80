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
