"""Checks that all ranks compute the same loss, which the backward collectives assume."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from opdeck._utils.torch_internals import is_transformed
from opdeck.ops.all_reduce.operators import compare_gradient
from opdeck.parallel.extension import CallConventions
from opdeck.parallel.ranks.rng import generator_of

from .compiled import Comparer

_SUMS = 8
_STEP = 2.399963  # the golden angle, so that the cosines of its multiples do not repeat


def watch_gradients(output: object, comparer: Comparer, conventions: CallConventions) -> object:
    """Makes the backward pass compare the gradient of each replicated output between the ranks."""
    if isinstance(output, Tensor):
        return _watched(output, 0, comparer)
    if isinstance(output, dict):
        for number, key in enumerate(conventions.replicated_keys(output)):
            output[key] = _watched(output[key], number, comparer)
    elif isinstance(output, list | tuple) and output:
        first = _watched(output[0], 0, comparer)
        if first is not output[0] and type(output) in (list, tuple):
            return type(output)([first, *output[1:]])
    return output


def _watched(value: object, number: int, comparer: Comparer) -> object:
    if not (type(value) is Tensor and value.requires_grad and value.is_floating_point()):
        return value
    if torch.compiler.is_compiling():
        return _Watched.apply(value, number, comparer.name)
    if value.grad_fn is not None:
        value.register_hook(unserializable_hook(partial(_on_gradient, number, comparer)))
    return value


def _on_gradient(number: int, comparer: Comparer, grad: Tensor | None) -> None:
    # A device has no generator while a graph is being captured, when values cannot be read.
    is_readable = type(grad) is Tensor and generator_of(grad.device) is not None
    if grad is not None and is_readable and not is_transformed():
        comparer.compare_gradient(_summary(grad), number, _tolerance(grad))


def _summary(grad: Tensor) -> Tensor:
    """A norm and a few weighted sums, which change even if a label only moves."""
    grad = torch.atleast_2d(grad.detach()).flatten(0, -2)
    count, width = grad.shape
    places = partial(torch.arange, dtype=torch.float32, device=grad.device)
    by_row = (grad @ (places(width) * _STEP).cos().to(grad.dtype)).float()
    sums = (torch.outer(places(1, _SUMS + 1) * _STEP, places(count)).cos() * by_row).sum(1)
    return torch.cat([torch.linalg.vector_norm(by_row)[None], sums])


def _tolerance(grad: Tensor) -> float:
    return max(1e-4, 2 * torch.finfo(grad.dtype).eps)


class _Watched(torch.autograd.Function):
    """Does the work of the gradient hook in a compiled graph, which cannot take hooks."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, number: int, comparer: str) -> Tensor:
        ctx.number, ctx.comparer = number, comparer
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        one = compare_gradient(_summary(grad), ctx.number, _tolerance(grad), ctx.comparer)
        return grad * one, None, None
