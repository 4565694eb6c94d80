"""The linear operators on a GPU: checks, outputs and tile sizes around the Triton programs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.ops._triton import (
    FLOATS,
    as_rows,
    check,
    check_rows,
    contiguous,
    divide_up,
    launch,
    require,
)

from . import _triton_programs as programs
from ._layout import BLOCK, TILE, Layout

_FEW_INPUTS = 8  # up to here each input row streams the weights for itself
_BLOCKS_AT_A_TIME = 32
_PRODUCT_TILE = 64
_MAX_FEATURES = 2**25  # keeps the offsets within a row in 32 bits


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    bits: int,
    group_size: int,
) -> Tensor:
    return _apply(x, [weight], [bias], [Layout(out_features, in_features, bits, group_size)])


def quantized_linears(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    out_features: list[int],
    in_features: int,
    bits: int,
    group_size: int,
) -> Tensor:
    require(
        0 < len(weights) == len(out_features) and len(biases) in (0, len(weights)),
        "each of one or more weights needs its out_features, and a bias if any has one",
    )
    layouts = [Layout(rows, in_features, bits, group_size) for rows in out_features]
    return _apply(x, weights, biases or [None] * len(weights), layouts)


def _checked(weight: Tensor, layout: Layout, device: torch.device) -> Tensor:
    rows, width, bits, group_size = layout
    if not (bits in (4, 8) and rows > 0 and 0 < group_size <= width <= _MAX_FEATURES):
        require(bits in (4, 8), f"bits must be 4 or 8, not {bits}")
        require(rows > 0, f"out_features must be positive, not {rows}")
        require(width <= _MAX_FEATURES, f"in_features must be at most {_MAX_FEATURES} on a GPU")
        require(False, f"group_size must be from 1 to in_features ({width}), not {group_size}")
    check("weight", weight, device, (torch.uint8,), layout.shape)
    weight = weight.contiguous()
    return weight.clone() if weight.data_ptr() % 4 else weight


def _apply(
    x: Tensor, weights: list[Tensor], biases: Sequence[Tensor | None], layouts: list[Layout]
) -> Tensor:
    check_rows("x", x)
    device, (_, width, bits, group_size) = x.device, layouts[0]
    weights = [_checked(*layer, device) for layer in zip(weights, layouts, strict=True)]
    for bias, layout in zip(biases, layouts, strict=True):
        check("bias", bias, device, FLOATS, (layout.out_features,))
    require(x.shape[-1] == width, f"x must end in {width} features, not {list(x.shape)}")

    inputs, per_group = x.numel() // width, layouts[0].blocks
    blocks = layouts[0].groups * per_group
    count = inputs * blocks
    rounded = (
        x.new_empty(count, BLOCK, dtype=torch.int8),
        x.new_empty(count, 2, dtype=torch.float32),
    )
    source = (*as_rows(x), *rounded, count, width, group_size, blocks, per_group, 64)
    launch(programs.round_input, device, divide_up(count, 64), *source, enable_fp_fusion=False)

    sizes = [layout.out_features for layout in layouts]
    y = x.new_empty(*x.shape[:-1], sum(sizes))
    parts = y.split(sizes, -1) if len(sizes) > 1 else [y]
    for weight, bias, part, rows in zip(weights, biases, parts, sizes, strict=True):
        pointers = (*rounded, weight, contiguous(bias), part)
        args = (*pointers, y.shape[-1], inputs, rows, blocks, per_group, bits)
        if inputs <= _FEW_INPUTS:
            tiles = inputs * divide_up(rows, TILE)
            launch(programs.few_inputs, device, tiles, *args, _BLOCKS_AT_A_TIME, num_warps=8)
        else:
            height = _PRODUCT_TILE if inputs > 32 else 16
            tiles = divide_up(inputs, height) * divide_up(rows, _PRODUCT_TILE)
            launch(programs.many_inputs, device, tiles, *args, height, _PRODUCT_TILE)
    return y


def weight_rows(
    weight: Tensor,
    indices: Tensor,
    dtype: torch.dtype,
    out_features: int,
    in_features: int,
    bits: int,
    group_size: int,
) -> Tensor:
    device, layout = weight.device, Layout(out_features, in_features, bits, group_size)
    weight = _checked(weight, layout, device)
    check("indices", indices, device, (torch.int64, torch.int32))
    require(dtype in FLOATS, f"dtype must be float32, bfloat16 or float16, not {dtype}")
    y = weight.new_empty(*indices.shape, in_features, dtype=dtype)
    if count := indices.numel():
        in_range = weight.new_ones((), dtype=torch.int32)
        sizes = (count, out_features, in_features, group_size, layout.groups * layout.blocks)
        args = (weight, indices.contiguous(), y, in_range, *sizes, layout.blocks, bits, 8, 128)
        tiles = divide_up(count, 8) * divide_up(in_features, 128)
        launch(programs.read_rows, device, tiles, *args, enable_fp_fusion=False)
        # As in torch's own embedding, the device raises it, so that the host need not wait.
        torch._assert_async(in_range, f"opdeck: an index is out of range for {out_features} rows")
    return y


def typical_calls() -> Iterator[Sample]:
    for bits, group_size in ((8, 4096), (4, 32)):
        layout = Layout(4096, 4096, bits, group_size)
        weight = torch.empty(layout.shape, dtype=torch.uint8)
        for inputs in (1, 16, 512):
            x = torch.empty(inputs, 4096, dtype=torch.bfloat16)
            yield Sample("quantized_linear", (x, weight, x[0], *layout), f"int{bits} x {inputs}")
        args = (weight, torch.zeros(4, dtype=torch.int64), torch.bfloat16, *layout)
        yield Sample("weight_rows", args, f"int{bits}")
