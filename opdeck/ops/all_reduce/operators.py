"""One step of a collective among processes that have all mapped `segment`.

A rank posts `x` in its own row of the segment, waits for the others to post the same `step` and
`tag`, and fills `out`. A step that timed out may be tried again.
"""

from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import check_dtype, check_floats, check_shape, require

from . import reference
from .layout import HEADER_BYTES

_STEP = "(Tensor(a!) out, Tensor x, Tensor(b!) segment, int rank, int step, int tag, float timeout)"


def _check(out: Tensor, x: Tensor, segment: Tensor, rank: int, *_: Any, joins: bool = True) -> None:
    check_floats(None if joins else x, "x")
    check_dtype(out, x.dtype, "out")
    require(x.is_contiguous() and out.is_contiguous(), "x and out must be contiguous")
    for name, tensor in (("x", x), ("out", out)) if joins else ():
        require(tensor.dim() > 0, name, " must have at least one dimension")
    check_shape(out, (*x.shape[:-1], out.shape[-1]) if joins else x.shape, "out")
    check_dtype(segment, torch.uint8, "segment")
    is_rows = segment.dim() == 2 and segment.is_contiguous()
    require(is_rows, "segment must be contiguous, with one row for each rank")
    ranks, pitch = segment.shape
    is_aligned = pitch > HEADER_BYTES and pitch % 128 == 0
    require(is_aligned, "a row of segment must be aligned, and hold a header and two slots")
    require(0 <= rank < ranks, "rank ", rank, " is not one of ", ranks)


shared_sum = Operator(
    f"shared_sum{_STEP} -> ()",
    outputs=lambda *args: _check(*args, joins=False),
    reference=reference.shared_sum,
    host_only=True,
)
shared_gather = Operator(
    f"shared_gather{_STEP} -> ()", outputs=_check, reference=reference.shared_gather, host_only=True
)


class AllReduceBuilder(OpBuilder):
    NAME = "all_reduce"
    sources = ("cpu/kernel.cpp",)
    operators = (shared_sum, shared_gather)
