"""Tensors that an operator writes in place: a recurrent state, or the pages of a KV cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import is_transformed
from opdeck.op_builder import Operator
from opdeck.op_builder.checks import require


def check_writable(tensor: Tensor, name: str) -> None:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    is_expanded = tensor.numel() > 0 and any(size > 1 and stride == 0 for size, stride in pairs)
    require(not is_expanded, name, " is expanded, so it cannot be written in place")


def call_in_place(operator: Operator, *args: object, written: Sequence[Tensor]) -> Any:
    """Calls an operator that writes to some of its arguments, under autograd's rules for writes.

    A call that needs a gradient runs the reference. Any other bumps the version of the `written`
    tensors, so that a backward pass that saved their old values raises.
    """
    needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))
    if needs_grad or is_transformed():
        return operator.on_reference(*args)
    result = operator(*args)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(written)
    return result
