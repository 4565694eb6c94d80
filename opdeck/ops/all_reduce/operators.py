"""The operators: single steps in shared memory, and whole collectives for graphs to record."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require
from opdeck.op_builder.contract.composite import Collective

from . import by_name, reference
from .layout import HEADER_BYTES

_STEP = "(Tensor(a!) out, Tensor x, Tensor(b!) segment, int rank, int step, int tag, float timeout)"


def _check(
    out: Tensor, x: Tensor, segment: Tensor, rank: int, *_: Any, is_gather: bool = True
) -> None:
    check_floats(None if is_gather else x, "x")
    check_dtype(out, x.dtype, "out")
    require(x.is_contiguous() and out.is_contiguous(), "x and out must be contiguous")
    if is_gather:
        require(x.dim() > 0, "x must have at least one dimension")
        require(out.dim() > 0, "out must have at least one dimension")
    check_shape(out, (*x.shape[:-1], out.shape[-1]) if is_gather else x.shape, "out")
    check_dtype(segment, torch.uint8, "segment")
    is_rows = segment.dim() == 2 and segment.is_contiguous()
    require(is_rows, "segment must be contiguous, with one row for each rank")
    ranks, pitch = segment.shape
    is_aligned = pitch > HEADER_BYTES and pitch % 128 == 0
    require(is_aligned, "a row of segment must be aligned, and hold a header and two slots")
    require(0 <= rank < ranks, "rank ", rank, " is not one of ", ranks)


def refuse_second_order() -> None:
    """Call it in a backward function, where grad mode is on only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError("opdeck: create_graph=True is not supported across ranks")


def _pass_through(call: SimpleNamespace, grad: Tensor) -> dict[str, Tensor]:
    refuse_second_order()
    return {"x": grad}


shared_sum = Operator(
    f"shared_sum{_STEP} -> ()",
    outputs=lambda *args: _check(*args, is_gather=False),
    reference=reference.shared_sum,
    host_only=True,
)
shared_gather = Operator(
    f"shared_gather{_STEP} -> ()", outputs=_check, reference=reference.shared_gather, host_only=True
)
all_reduce = Collective(
    "all_reduce(Tensor x, str ranks) -> Tensor",
    outputs=lambda x, ranks: x,
    reference=by_name.all_reduce,
    backward=_pass_through,
    saves=(),
)
all_gather = Collective(
    "all_gather(Tensor x, int[] widths, str ranks) -> Tensor",
    outputs=lambda x, widths, ranks: Output((*x.shape[:-1], sum(widths)), x.dtype),
    reference=by_name.all_gather,
)
# It mutates `counter`, so that a compiler neither removes nor reorders its calls.
compare_calls = Collective(
    "compare_calls(Tensor(a!) counter, Tensor[] tensors, SymInt[] numbers, str layout,"
    " str comparer) -> ()",
    outputs=lambda *args: None,
    reference=by_name.compare_calls,
)
# It gives 1, by which the caller multiplies the gradient so that a compiler keeps the call.
compare_gradient = Collective(
    "compare_gradient(Tensor summary, int output, float tolerance, str comparer) -> Tensor",
    outputs=lambda summary, *args: Output((), summary.dtype),
    reference=by_name.compare_gradient,
)


class AllReduceBuilder(OpBuilder):
    """Builds the shared-memory collectives behind `all_reduce_sum`.

    `shared_sum` and `shared_gather` each run one step among processes that have mapped `segment`. A
    rank writes `x` into its own row of the segment, waits for the others to write the same `step`
    and `tag`, and fills `out`. A step that timed out may be tried again.
    """

    NAME = "all_reduce"
    # A CPU graph leaves other namespaces' operators to Python, where a wait can be interrupted.
    namespace = "opdeck_ranks"
    sources = ("cpu/kernel.cpp",)
    operators = (shared_sum, shared_gather, all_reduce, all_gather, compare_calls, compare_gradient)
