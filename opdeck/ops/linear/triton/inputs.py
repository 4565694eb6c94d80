"""What the Triton kernels of both packings do with their inputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from opdeck._utils.torch_internals import assert_async
from opdeck.op_builder.checks import require
from opdeck.op_builder.gpu.launch_plans import allocate
from opdeck.ops._common.triton import as_rows, divide_up, launch
from opdeck.ops.linear.packings.layout import BLOCK, Layout
from opdeck.ops.linear.routing import blocks_of

from . import programs

_MAX_FEATURES = 2**25  # keeps the offsets within a row in 32 bits


def aligned(weight: Tensor, width: int) -> Tensor:
    require(width <= _MAX_FEATURES, "in_features must be at most ", _MAX_FEATURES, " on a GPU")
    weight = weight.contiguous()
    return weight.clone() if weight.data_ptr() % 4 else weight


def rounded(x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    width, blocks = layout.in_features, layout.groups * layout.blocks
    count = x.numel() // width * blocks
    codes, factors = allocate(x, (count, BLOCK), torch.int8), allocate(x, (count, 2), torch.float32)
    source = (*as_rows(x), codes, factors, count, width, layout.group_size, blocks, layout.blocks)
    tiles = divide_up(count, 64)
    launch(programs.round_input, x.device, tiles, *source, 64, enable_fp_fusion=False)
    return codes, factors


def assert_in_range(flag: Tensor, count: int) -> None:
    """As in torch's own embedding, the device raises it, so that the host need not wait."""
    assert_async(flag, f"opdeck: an index is out of range for {count} rows")


def safe_choices(choices: Tensor, experts: int) -> Tensor:
    require(experts > 0, "weight holds no expert")
    safe = choices.clamp(0, experts - 1)
    assert_in_range((safe == choices).all(), experts)
    return safe.flatten().long()


def in_experts_order(
    rows: Tensor, choices: Tensor, experts: int, height: int, product: Callable[..., Tensor]
) -> Tensor:
    """`product(rows, routes)` gets them sorted, with `blocks_of` for tiles of that height."""
    ordered, order = choices.sort(stable=True)
    return product(rows[order], blocks_of(ordered, experts, height))[order.argsort()]
