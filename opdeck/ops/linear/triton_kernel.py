"""The linear operators on a GPU: outputs and tile sizes around the Triton programs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck._torch_internals import assert_async
from opdeck.op_builder import Sample
from opdeck.op_builder.checks import require
from opdeck.ops._triton import as_rows, contiguous, divide_up, launch

from . import _triton_programs as programs
from . import reference
from ._layout import BLOCK, TILE, Layout

_FEW_INPUTS = 8  # up to here each input row streams the weights for itself
_BLOCKS_AT_A_TIME = 32
_PRODUCT_TILE = 64
_MAX_FEATURES = 2**25  # keeps the offsets within a row in 32 bits


def quantized_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, *format: int
) -> Tensor:
    return quantized_linears(x, [weight], [bias], [rows], *format)


def _aligned(weight: Tensor, width: int) -> Tensor:
    require(width <= _MAX_FEATURES, "in_features must be at most ", _MAX_FEATURES, " on a GPU")
    weight = weight.contiguous()
    return weight.clone() if weight.data_ptr() % 4 else weight


def _rounded(x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    width, blocks = layout.in_features, layout.groups * layout.blocks
    count = x.numel() // width * blocks
    rounded = (
        x.new_empty(count, BLOCK, dtype=torch.int8),
        x.new_empty(count, 2, dtype=torch.float32),
    )
    source = (*as_rows(x), *rounded, count, width, layout.group_size, blocks, layout.blocks, 64)
    launch(programs.round_input, x.device, divide_up(count, 64), *source, enable_fp_fusion=False)
    return rounded


def _format(weight: Tensor, layout: Layout) -> tuple[int, ...]:
    return layout.groups * layout.blocks, layout.blocks, layout.bits, 1 + layout.is_wide(weight)


def quantized_linears(
    x: Tensor,
    weights: list[Tensor],
    biases: Sequence[Tensor | None],
    sizes: list[int],
    *format: int,
) -> Tensor:
    device, layout, width = x.device, Layout(0, *format), format[0]
    weights, biases = [_aligned(w, width) for w in weights], biases or [None] * len(weights)
    inputs, rounded = x.numel() // width, _rounded(x, layout)
    y = x.new_empty(*x.shape[:-1], sum(sizes))
    parts = y.split(sizes, -1) if len(sizes) > 1 else [y]
    for weight, bias, part, rows in zip(weights, biases, parts, sizes, strict=True):
        pointers = (*rounded, weight, contiguous(bias), part)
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
    rows, weight = layout.out_features, _aligned(weight, layout.in_features)
    y = x.new_empty(*choices.shape, rows)
    if not inputs:
        return y
    require(experts > 0, "weight holds no expert")
    safe, x = choices.clamp(0, experts - 1).flatten(), x.expand(*choices.shape, -1)
    in_range = (safe == choices.flatten()).all()
    assert_async(in_range, f"opdeck: an index is out of range for {experts} rows")
    if inputs <= _FEW_INPUTS * experts:
        args = (*_rounded(x, layout), weight, None, y, rows, inputs, rows, *_format(weight, layout))
        _launch_few(
            x.device, inputs * divide_up(rows, TILE), args, safe.contiguous(), weight.stride(0)
        )
        return y
    ordered, order = safe.long().sort(stable=True)
    height = _PRODUCT_TILE if inputs > 32 * experts else 16
    runs, rounded = _runs(ordered, experts, height), _rounded(x.flatten(0, 1)[order], layout)
    args = (*rounded, weight, None, y, rows, len(runs) * height, rows, *_format(weight, layout))
    tiles = len(runs) * divide_up(rows, _PRODUCT_TILE)
    launch(
        programs.many_inputs, x.device, tiles, *args, height, _PRODUCT_TILE, runs, weight.stride(0)
    )
    return y.flatten(0, 1)[order.argsort()].view(y.shape)


def _runs(ordered: Tensor, experts: int, height: int) -> Tensor:
    """As many as any choices could need, so that the host need not read them. Some are empty."""
    bounds = torch.searchsorted(ordered, torch.arange(experts + 1, device=ordered.device))
    needed = (bounds.diff() + height - 1) // height
    ends = needed.cumsum(0)
    run = torch.arange(len(ordered) // height + experts, device=ordered.device)
    expert = torch.searchsorted(ends, run, right=True).clamp(max=experts - 1)
    first = bounds[expert] + (run - (ends - needed)[expert]) * height
    return torch.stack([expert, first, bounds[expert + 1]], 1)


def transposed_linear(grad: Tensor, weight: Tensor, *layout: int) -> Tensor:
    """The vendor's product, on a piece of the weight at a time."""
    if not grad.numel():
        return grad.new_empty(*grad.shape[:-1], layout[1])
    return reference.transposed_product(grad, partial(weight_rows, weight), Layout(*layout))


def weight_rows(weight: Tensor, indices: Tensor, dtype: torch.dtype, *format: int) -> Tensor:
    out_features, in_features, _, group_size = layout = Layout(*format)
    device, weight = weight.device, _aligned(weight, in_features)
    y = weight.new_empty(*indices.shape, in_features, dtype=dtype)
    if count := indices.numel():
        in_range = weight.new_ones((), dtype=torch.int32)
        sizes = (count, out_features, in_features, group_size)
        args = (weight, indices.contiguous(), y, in_range, *sizes, *_format(weight, layout), 8, 128)
        tiles = divide_up(count, 8) * divide_up(in_features, 128)
        launch(programs.read_rows, device, tiles, *args, enable_fp_fusion=False)
        # As in torch's own embedding, the device raises it, so that the host need not wait.
        assert_async(in_range, f"opdeck: an index is out of range for {out_features} rows")
    return y


def typical_calls() -> Iterator[Sample]:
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
