"""The program of an adapter's products."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from opdeck.ops._common.triton import load, program, store


@triton.jit
def multiply(
    x, x_stride, weight, weight_stride, y, height, width, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr
):
    """One input by some rows of the weight."""
    tiles = (height - 1) // OUTPUTS + 1
    row = program() // tiles
    output = program() % tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros((OUTPUTS, BLOCK), tl.float32)
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        inputs = load(x + row * x_stride + column, column < width)
        mask = (output[:, None] < height) & (column < width)
        sums += inputs * load(weight + output[:, None] * weight_stride + column, mask)
    store(y + row * height + output, tl.sum(sums, 1), output < height)
