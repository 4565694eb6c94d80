"""The gated delta rule on a GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.gpu.launch_plans import allocate, planned
from opdeck.ops._common.triton import divide_up, launch, power_of_two, warps_for
from opdeck.ops.delta_rule.reference import EPSILON

from . import programs

_TILE = 1024  # small, since the tokens are sequential and only the tiles run in parallel


@planned
def gated_delta_rule_(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float,
    normalize: bool,
    state: Tensor,
) -> Tensor:
    (batch, tokens, heads, value_size), (key_heads, key_size) = value.shape, key.shape[2:]
    output = allocate(value, value.shape)
    if tokens == 0:
        return output
    rows = power_of_two(key_size)
    columns = min(power_of_two(value_size), max(_TILE // rows, 1))
    launch(
        programs.advance,
        value.device,
        batch * heads * divide_up(value_size, columns),
        tuple((tensor, tensor.stride()) for tensor in (query, key, value, log_decay, beta)),
        (state, state.stride()),
        output,
        tokens,
        (heads, heads // key_heads, key_size, value_size),
        float(scale),
        EPSILON if normalize else None,
        rows,
        columns,
        num_warps=warps_for(rows * columns),
    )
    return output


def typical_calls() -> Iterator[Sample]:
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        key, value = (torch.empty(1, 16, heads, 128, dtype=dtype) for heads in (16, 32))
        gates = torch.empty(1, 16, 32), torch.empty(1, 16, 32, dtype=dtype)
        state = torch.empty(1, 32, 128, 128)
        yield Sample("gated_delta_rule_", (key, key, value, *gates, 0.1, True, state), name)
