"""The check of a state that is written in place, and autograd's rules for that write."""

import torch
from torch import Tensor

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import is_transformed
from opdeck.op_builder import Operator
from opdeck.op_builder.checks import check_not_expanded


def check_writable(state: Tensor) -> None:
    check_not_expanded(state, "state")


def advance(operator: Operator, state: Tensor, *args: object) -> Tensor:
    """Calls an operator whose last argument is the state. Gradients follow its reference."""
    tensors = tensors_in((state, args))
    if is_transformed() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return operator.on_reference(*args, state)
    result = operator(*args, state)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(state)
    return result
