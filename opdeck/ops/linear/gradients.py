"""The products' gradients. A weight is frozen, and the input's rounding is straight-through.

`transposed(grad, *parts, *layout)` is `grad @ weight`. A call's parts are its `weight`, and its
`grid` and `units` if it has them.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES

from . import reference
from .packings.layout import Layout
from .routing import by_experts

Function = Callable[..., Tensor]
Gradients = dict[str, Tensor | None]

# The most weights that are in 16 bits at once. With fewer, adding up costs more than multiplying.
_PIECE = 1 << 25


def of_linear(transposed: Function, call: SimpleNamespace, grad: Tensor) -> Gradients:
    grads: Gradients = {"grid": None, "units": None}
    if "x" in call.needs:
        grads["x"] = transposed(grad, *_parts(call), *_format(call))
    if "bias" in call.needs:
        grads["bias"] = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
    return grads


def of_experts(transposed: Function, call: SimpleNamespace, grad: Tensor) -> Gradients:
    def product(rows: Tensor, pick: Function) -> Tensor:
        return transposed(rows, *map(pick, _parts(call)), *_format(call))

    each = by_experts(grad, call.choices, len(call.weight), call.in_features, product)
    return {"x": each.sum_to_size(call.x.shape), "grid": None}


def through_rows(
    rows: Function, grad: Tensor, weight: Tensor, grid: Tensor, *layout: int
) -> Tensor:
    """`transposed` for a packing that reads its rows, by the device's own matrix product."""
    product = _half_product if _is_half_on_device(grad) else reference.transposed_product
    return product(grad, partial(rows, weight, grid), Layout(*layout))


def through_tiles(
    transposed: Function, rows: Function, grad: Tensor, weight: Tensor, *layout: int
) -> Tensor:
    """The operator `transposed` rounds no weight, so it cannot use a device's 16-bit product."""
    if _is_half_on_device(grad):
        return _half_product(grad, partial(rows, weight), Layout(*layout))
    return transposed(grad, weight, *layout)


def through_compact(
    transposed: Function, rows: Function, grad: Tensor, weight: Tensor, *format: int
) -> Tensor:
    if _is_half_on_device(grad):
        read = reference.rows_in(rows, weight, *format[4:])
        return _half_product(grad, read, Layout(*format[:4]))
    return transposed(grad, weight, *format)


def through_widened(
    rows: Function, grad: Tensor, weight: Tensor, grid: Tensor, units: Tensor, *format: int
) -> Tensor:
    def read(weight: Tensor, grid: Tensor, *args: object) -> Tensor:
        return rows(weight, grid, units, *args, *format[4:])

    return through_rows(read, grad, weight, grid, *format[:4])


def _is_half_on_device(grad: Tensor) -> bool:
    return not grad.is_cpu and grad.dtype in HALF_TYPES


def _half_product(grad: Tensor, rows: Function, layout: Layout) -> Tensor:
    """In the gradient's dtype, as a float layer's is. A large weight's pieces add up in fp32."""
    every_row = torch.arange(layout.out_features, device=grad.device)
    step = max(_PIECE // layout.in_features, 1)
    if layout.out_features <= step:
        return grad @ rows(every_row, grad.dtype, *layout)
    unit = None
    if grad.dtype is torch.float16:  # one piece's share may overflow where the total does not
        largest = grad.detach().abs().amax(-1, keepdim=True).float().clamp(min=1)
        unit = largest.log2().floor().clamp(max=15).exp2()
        grad = grad / unit.half()
    total = grad.new_zeros(*grad.shape[:-1], layout.in_features, dtype=torch.float32)
    for first in range(0, layout.out_features, step):
        piece = slice(first, first + step)
        total = total + grad[..., piece] @ rows(every_row[piece], grad.dtype, *layout)
    return (total if unit is None else total * unit).to(grad.dtype)


def _parts(call: SimpleNamespace) -> list[Tensor]:
    return [getattr(call, name) for name in ("weight", "grid", "units") if hasattr(call, name)]


def _format(call: SimpleNamespace) -> tuple[int, ...]:
    scheme = (call.levels, call.scales) if hasattr(call, "levels") else ()
    return call.out_features, call.in_features, call.bits, call.group_size, *scheme
