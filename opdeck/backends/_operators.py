"""What one of torch's operators does to its arguments, read from its schema."""

from functools import cache
from typing import Any

import torch

# Batch norm updates these although its older schemas do not say so.
_UNDECLARED_WRITES = {"aten::native_batch_norm": ("running_mean", "running_var")}


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


@cache
def is_view(operator: Any) -> bool:
    """Whether the operator, which must not be composite, touches no values."""
    if operator is torch.ops.aten._unsafe_view.default or torch.Tag.inplace_view in operator.tags:
        return True
    return operator.is_view


@cache
def is_composite(operator: Any) -> bool:
    """Whether the operator is only a name for a sequence of others."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(operator.name()) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    )


def written_tensors(operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    values = [args[at] if at < len(args) else kwargs.get(name) for at, name in _writes(operator)]
    return tensors_in(values)


@cache
def _writes(operator: Any) -> list[tuple[int, str]]:
    schema = operator._schema
    undeclared = _UNDECLARED_WRITES.get(schema.name, ())
    return [
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    ]
