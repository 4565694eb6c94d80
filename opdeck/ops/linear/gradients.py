"""The products' gradients. A weight is frozen, and the input's rounding lets them straight through.

`transposed(grad, *parts, *layout)` is `grad @ weight`. A call's parts are its `weight`, and its
`grid` if it has one.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from . import reference
from .layout import Layout
from .routing import by_experts

Function = Callable[..., Tensor]
Gradients = dict[str, Tensor | None]


def of_linear(transposed: Function, call: SimpleNamespace, grad: Tensor) -> Gradients:
    grads: Gradients = {"grid": None}
    if "x" in call.needs:
        grads["x"] = transposed(grad, *_parts(call), *_layout(call))
    if "bias" in call.needs:
        grads["bias"] = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
    return grads


def of_experts(transposed: Function, call: SimpleNamespace, grad: Tensor) -> Gradients:
    def product(rows: Tensor, pick: Function) -> Tensor:
        return transposed(rows, *map(pick, _parts(call)), *_layout(call))

    each = by_experts(grad, call.choices, len(call.weight), call.in_features, product)
    return {"x": each.sum_to_size(call.x.shape), "grid": None}


def through_rows(
    rows: Function, grad: Tensor, weight: Tensor, grid: Tensor, *layout: int
) -> Tensor:
    """`transposed` for a packing that reads its rows, by the device's own matrix product."""
    return reference.transposed_product(grad, partial(rows, weight, grid), Layout(*layout))


def _parts(call: SimpleNamespace) -> list[Tensor]:
    return [call.weight, call.grid] if hasattr(call, "grid") else [call.weight]


def _layout(call: SimpleNamespace) -> Layout:
    return Layout(call.out_features, call.in_features, call.bits, call.group_size)
