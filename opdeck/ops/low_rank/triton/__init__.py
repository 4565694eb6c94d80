"""An adapter's products for a few tokens on a GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import as_rows, divide_up, launch, power_of_two

from . import programs

_TILE = 2048


@planned
def thin_linear(x: Tensor, weight: Tensor) -> Tensor:
    height, width = weight.shape
    y = allocate(x, (*x.shape[:-1], height))
    if y.numel():
        block = min(power_of_two(width), _TILE)
        tiles = y.numel() // height * divide_up(height, _TILE // block)
        args = (*as_rows(x), *as_rows(weight), y, height, width, _TILE // block, block)
        launch(programs.multiply, x.device, tiles, *args)
    return y


def typical_calls() -> Iterator[Sample]:
    for name, (height, width) in (("down", (16, 4096)), ("up", (4096, 16))):
        yield Sample("thin_linear", (torch.empty(1, width), torch.empty(height, width)), name)
