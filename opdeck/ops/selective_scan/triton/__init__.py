"""The selective scan on a GPU: one launch, in which each program keeps its state in registers."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import contiguous, divide_up, launch, power_of_two

from . import programs

_TILE = 512  # values of the state. Tokens are sequential, so many small programs fill a GPU best.


@planned
def selective_scan_(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    gate: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float,
    state: Tensor,
) -> Tensor:
    y, (batch, tokens, channels) = allocate(x, x.shape), x.shape
    if x.numel():
        groups, size = B.shape[2:]
        block = power_of_two(size)
        rows = max(_TILE // block, 1)
        blocks = divide_up(channels // groups, rows)
        gate_strides = (0, 0, 0) if gate is None else gate.stride()
        launch(
            *(programs.scan, x.device, batch * groups * blocks),
            *(x, *x.stride(), dt, *dt.stride()),
            *(A.contiguous(), B, *B.stride(), C, *C.stride(), contiguous(D), gate, *gate_strides),
            *(contiguous(dt_bias), dt_min, dt_max, state, *state.stride(), y),
            *(tokens, channels, channels // dt.shape[2], groups, size, blocks),
            *(A.dim() == 2, dt_softplus, rows, block),
            num_warps=4,
        )
    return y


def typical_calls() -> Iterator[Sample]:
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        x = torch.empty(2, 16, 1536, dtype=dtype)
        for kind, heads, size in (("Mamba-2", 48, 128), ("Mamba", 1536, 16)):
            dt, B = x.new_empty(2, 16, heads), x.new_empty(2, 16, 1, size)
            A = torch.empty((heads, size) if kind == "Mamba" else (heads,))
            options = (dt[0, 0], x if kind == "Mamba" else None, dt[0, 1], True, 0.0, math.inf)
            args = (x, dt, A, B, B, *options, torch.empty(2, 1536, size))
            yield Sample("selective_scan_", args, f"{name} {kind}")
