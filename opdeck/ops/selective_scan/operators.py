"""The selective scan's operator and its checks."""

from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_floats, check_shape, require
from opdeck.ops._common.in_place import check_writable

from . import reference


def check_dimensions(x: Tensor, dt: Tensor, B: Tensor) -> None:
    shapes = (x.shape, " and ", dt.shape)
    require(x.dim() == dt.dim() == 3, "x and dt must have three dimensions, not ", *shapes)
    require(B.dim() == 4, "B must have four dimensions, not ", B.shape)


def _scanned(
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
) -> Output:
    names = ("x", "dt", "A", "B", "C", "D", "gate", "dt_bias", "state")
    for name, tensor in zip(names, (x, dt, A, B, C, D, gate, dt_bias, state), strict=True):
        check_floats(tensor, name)
    check_dimensions(x, dt, B)
    (batch, tokens, channels), heads, (groups, size) = x.shape, dt.shape[2], B.shape[2:]
    divides = heads > 0 and channels % heads == 0
    require(divides, "dt's ", heads, " heads must divide x's ", channels, " channels")
    divides = groups > 0 and heads % groups == 0
    require(divides, "B's ", groups, " groups must divide dt's ", heads, " heads")
    check_shape(dt, (batch, tokens, channels if A.dim() == 2 else heads), "dt")
    check_shape(A, (heads, size) if A.dim() == 2 else (heads,), "A")
    check_shape(B, (batch, tokens, groups, size), "B")
    check_shape(C, B.shape, "C")
    check_shape(D, (heads,), "D")
    check_shape(gate, x.shape, "gate")
    check_shape(dt_bias, (heads,), "dt_bias")
    require(dt_min <= dt_max, "dt's limits must be in order")
    check_shape(state, (batch, channels, size), "state")
    check_writable(state, "state")
    return Output(x.shape, x.dtype)


selective_scan_ = Operator(
    "selective_scan_(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? gate,"
    " Tensor? dt_bias, bool dt_softplus, float dt_min, float dt_max, Tensor(a!) state) -> Tensor",
    outputs=_scanned,
    reference=reference.selective_scan_,
    replayable=True,
)


class SelectiveScanBuilder(OpBuilder):
    """Builds `selective_scan`."""

    NAME = "selective_scan"
    sources = ("cpu/kernel.cpp",)
    operators = (selective_scan_,)
