"""An op that an outside package adds to opdeck."""

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder

__all__ = ["ScaledAddBuilder", "scaled_add"]


class ScaledAddBuilder(OpBuilder):
    NAME = "scaled_add"
    namespace = "opdeck_example"
    schemas = ("scaled_add(Tensor x, Tensor y, float alpha) -> Tensor",)
    sources = ("kernel.cpp", "kernel.cu")


def scaled_add(x: Tensor, y: Tensor, alpha: float = 1.0) -> Tensor:
    """`x + alpha * y`, for two tensors of one shape and dtype."""
    return torch.ops.opdeck_example.scaled_add(x, y, alpha)


def _remember_alpha(ctx, inputs, output):
    ctx.alpha = inputs[2]


def _backward(ctx, grad):
    return grad, grad * ctx.alpha, None


torch.library.register_autograd(
    "opdeck_example::scaled_add", _backward, setup_context=_remember_alpha
)
