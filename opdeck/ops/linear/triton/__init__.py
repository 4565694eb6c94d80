"""The linear operators on a GPU. Those here serve weights that stay in tiles."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import contiguous, divide_up, launch
from opdeck.ops.linear import reference
from opdeck.ops.linear.layout import TILE, Layout

from . import planar, programs
from .inputs import aligned, assert_in_range, in_experts_order, rounded, safe_choices
from .planar import planar_experts, planar_linear, planar_linears, planar_rows

__all__ = [
    "expert_linear",
    "planar_experts",
    "planar_linear",
    "planar_linears",
    "planar_rows",
    "quantized_linear",
    "quantized_linears",
    "transposed_linear",
    "typical_calls",
    "weight_rows",
]

_FEW_INPUTS = 8  # up to here each input row streams the weights for itself
_BLOCKS_AT_A_TIME = 32
_PRODUCT_TILE = 64


@planned
def quantized_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, *format: int
) -> Tensor:
    return quantized_linears(x, [weight], [bias], [rows], *format)


def _format(weight: Tensor, layout: Layout) -> tuple[int, ...]:
    return layout.groups * layout.blocks, layout.blocks, layout.bits, 1 + layout.is_wide(weight)


@planned
def quantized_linears(
    x: Tensor,
    weights: list[Tensor],
    biases: Sequence[Tensor | None],
    sizes: list[int],
    *format: int,
) -> Tensor:
    device, layout, width = x.device, Layout(0, *format), format[0]
    weights, biases = [aligned(w, width) for w in weights], biases or [None] * len(weights)
    inputs, codes = x.numel() // width, rounded(x, layout)
    y = allocate(x, (*x.shape[:-1], sum(sizes)))
    parts = y.split(sizes, -1) if len(sizes) > 1 else [y]
    for weight, bias, part, rows in zip(weights, biases, parts, sizes, strict=True):
        pointers = (*codes, weight, contiguous(bias), part)
        args = (*pointers, y.shape[-1], inputs, rows, *_format(weight, layout))
        if inputs <= _FEW_INPUTS:
            _launch_few(device, inputs * divide_up(rows, TILE), args, None, 0)
        else:
            height = _PRODUCT_TILE if inputs > 32 else 16
            tiles = divide_up(inputs, height) * divide_up(rows, _PRODUCT_TILE)
            launch(programs.many_inputs, device, tiles, *args, height, _PRODUCT_TILE, None, 0)
    return y


def _launch_few(device: torch.device, tiles: int, args: tuple[Any, ...], *experts: Any) -> None:
    launch(programs.few_inputs, device, tiles, *args, _BLOCKS_AT_A_TIME, *experts, num_warps=8)


def expert_linear(x: Tensor, weight: Tensor, choices: Tensor, *format: int) -> Tensor:
    layout, inputs, experts = Layout(*format), choices.numel(), len(weight)
    rows, weight = layout.out_features, aligned(weight, layout.in_features)
    y = x.new_empty(inputs, rows)
    if not inputs:
        return y.view(*choices.shape, rows)
    safe, x = safe_choices(choices, experts), x.expand(*choices.shape, -1)
    height, sizes = _PRODUCT_TILE if inputs > 32 * experts else 16, (rows, *_format(weight, layout))

    def product(ordered: Tensor, runs: Tensor) -> Tensor:
        args = (*rounded(ordered, layout), weight, None, y, rows, len(runs) * height, *sizes)
        tiles = len(runs) * divide_up(rows, _PRODUCT_TILE)
        routing = (height, _PRODUCT_TILE, runs, weight.stride(0))
        launch(programs.many_inputs, x.device, tiles, *args, *routing)
        return y

    if inputs > _FEW_INPUTS * experts:
        y = in_experts_order(x.flatten(0, 1), safe, experts, height, product)
    else:
        args = (*rounded(x, layout), weight, None, y, rows, inputs, *sizes)
        _launch_few(x.device, inputs * divide_up(rows, TILE), args, safe, weight.stride(0))
    return y.view(*choices.shape, rows)


def transposed_linear(grad: Tensor, weight: Tensor, *layout: int) -> Tensor:
    """The vendor's product, on a piece of the weight at a time."""
    if not grad.numel():
        return grad.new_empty(*grad.shape[:-1], layout[1])
    return reference.transposed_product(grad, partial(weight_rows, weight), Layout(*layout))


def weight_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *format: int) -> Tensor:
    out_features, in_features, _, group_size = layout = Layout(*format)
    device, weight = weight.device, aligned(weight, in_features)
    y = weight.new_empty(*indices.shape, in_features, dtype=dtype)
    if count := indices.numel():
        in_range = weight.new_ones((), dtype=torch.int32)
        sizes = (count, out_features, in_features, group_size)
        args = (weight, indices.contiguous(), y, in_range, *sizes, *_format(weight, layout), 8, 128)
        tiles = divide_up(count, 8) * divide_up(in_features, 128)
        launch(programs.read_rows, device, tiles, *args, enable_fp_fusion=False)
        assert_in_range(in_range, out_features)
    return y


def typical_calls() -> Iterator[Sample]:
    yield from planar.typical_calls()
    for bits, group_size in ((8, 4096), (4, 32)):
        layout = Layout(4096, 4096, bits, group_size)
        weight = torch.empty(layout.shape, dtype=torch.uint8)
        for inputs in (1, 16, 512):
            x = torch.empty(inputs, 4096, dtype=torch.bfloat16)
            yield Sample("quantized_linear", (x, weight, x[0], *layout), f"int{bits} x {inputs}")
        for tokens in (1, 64):
            routed = (x[:tokens, None], weight[None], torch.zeros(tokens, 2, dtype=torch.int64))
            yield Sample("expert_linear", (*routed, *layout), f"experts int{bits} x {tokens}")
        args = (weight, torch.zeros(4, dtype=torch.int64), torch.bfloat16, *layout)
        yield Sample("weight_rows", args, f"int{bits}")
