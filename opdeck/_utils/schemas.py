"""What one of torch's operators does to its arguments, read from its schema."""

from functools import cache

import torch

from .tensors import tensors_in
from .torch_internals import Args, Kwargs, OpOverload, has_kernel, is_operator

# Batch norm updates these although its older schemas do not say so.
_UNDECLARED_WRITES = {"aten::native_batch_norm": ("running_mean", "running_var")}


def operator_named(name: str) -> OpOverload:
    """The overload for a name such as "aten::neg" or "aten::add.Tensor"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@cache
def is_view(operator: OpOverload) -> bool:
    """Whether the operator, which must not be composite, touches no values."""
    if operator.name() == "aten::_unsafe_view" or torch.Tag.inplace_view in operator.tags:
        return True
    return operator.is_view


@cache
def is_composite(operator: OpOverload) -> bool:
    """Whether the operator is only a name for a sequence of others."""
    return is_operator(operator.name()) and has_kernel(operator.name(), "CompositeImplicitAutograd")


def written_tensors(operator: OpOverload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    return tensors_in(written_arguments(operator, args, kwargs))


def written_arguments(operator: OpOverload, args: Args, kwargs: Kwargs) -> list[object]:
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in _writes(operator)]


@cache
def _writes(operator: OpOverload) -> list[tuple[int, str]]:
    schema = operator._schema
    undeclared = _UNDECLARED_WRITES.get(schema.name, ())
    return [
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    ]
