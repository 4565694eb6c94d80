"""The norm's operators. The `_forward` ones also give each row's statistics, for the gradient."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck._utils.torch_internals import (
    constant_when_compiled,
    fake_mode,
    is_in_fake_mode,
    without_modes,
)
from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import (
    Output,
    check_dtype,
    check_floats,
    check_rows,
    check_shape,
    require,
)
from opdeck.op_builder.sharding import Placements, along_rows, leading_shards

from . import reference
from .reference import BIAS_GRAD, INPUT_GRAD, WEIGHT_GRAD

_COMMON = "Tensor? weight, Tensor? bias, float eps, bool rms"


def autocast_widens(x: Tensor, rms: bool) -> bool:
    """Whether autocast, which is on, runs torch's own norm of x in fp32. The CPU's never does."""
    return x.dtype in HALF_TYPES and _widens(x.device, x.dtype, rms)


@constant_when_compiled  # the compiler would look through a cache
def _widens(device: torch.device, dtype: torch.dtype, rms: bool) -> bool:
    return _torch_norm_dtype(device, dtype, rms) is torch.float32


@cache
def _torch_norm_dtype(device: torch.device, dtype: torch.dtype, rms: bool) -> torch.dtype:
    is_fake = is_in_fake_mode()  # and then this machine need not have the device
    with without_modes(), ExitStack() as stack:
        if is_fake:
            mode = stack.enter_context(fake_mode())
            stack.enter_context(mode)
        x = torch.ones(1, 8, dtype=dtype, device=device)
        return (F.rms_norm if rms else F.layer_norm)(x, (8,)).dtype


def _autocast_dtype(device_type: str, x: Tensor, *args: Any) -> torch.dtype:
    return torch.float32 if not x.is_cpu and autocast_widens(x, args[-1]) else x.dtype


def _check(x: Tensor, alike: dict[str, Tensor | None], **parameters: Tensor | None) -> Output:
    """Returns the description of a statistic."""
    check_rows(x, "x")
    for name, tensor in alike.items():
        check_dtype(tensor, x.dtype, name)
        check_shape(tensor, x.shape, name)
    for name, tensor in parameters.items():
        check_floats(tensor, name)
        check_shape(tensor, x.shape[-1:], name)
    return Output(x.shape[:-1], torch.promote_types(x.dtype, torch.float32))


def _forward_outputs(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Output, Output]:
    statistic = _check(x, {}, weight=weight, bias=bias)
    return x, statistic, statistic


def _add_forward_outputs(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor, Output, Output]:
    statistic = _check(x, {"residual": residual}, weight=weight, bias=bias)
    return x, residual, statistic, statistic


def _gated_output(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, group_size: int, *_: bool
) -> Tensor:
    _check(x, {"gate": gate}, weight=weight)
    width = x.shape[-1]
    divides = group_size > 0 and width % group_size == 0
    require(
        divides, "group_size must divide x's width of ", width, ", which ", group_size, " does not"
    )
    return x


def _backward_outputs(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    wanted: int,
    rms: bool,
) -> list[Output]:
    statistic = _check(x, {"grad": grad, "grad_sum": grad_sum}, weight=weight)
    for tensor in (mean, rstd):
        check_dtype(tensor, statistic.dtype, "mean and rstd")
        check_shape(tensor, statistic.shape, "mean and rstd")
    sizes = (x.shape[-1] if wanted & bit else 0 for bit in (WEIGHT_GRAD, BIAS_GRAD))
    sums = (Output((size,), statistic.dtype) for size in sizes)
    return [Output(x.shape if wanted & INPUT_GRAD else (0,), x.dtype), *sums]


def _backward_layouts(args: SimpleNamespace) -> Iterator[Placements]:
    from torch.distributed.tensor import Partial, Replicate

    for rows in leading_shards(args.x):
        grads = {INPUT_GRAD: rows, WEIGHT_GRAD: Partial(), BIAS_GRAD: Partial()}
        outputs = [grad if args.wanted & bit else Replicate() for bit, grad in grads.items()]
        yield dict.fromkeys(("grad", "grad_sum", "x", "mean", "rstd"), rows), outputs


def _gradients(
    call: SimpleNamespace, grad: Tensor | None, grad_sum: Tensor | None = None
) -> dict[str, Tensor | None]:
    if grad is None:
        return {"x": grad_sum, "residual": grad_sum}
    x = call.total if hasattr(call, "total") else call.x
    statistics = (call.mean, call.rstd)
    if torch.is_grad_enabled():  # create_graph: the statistics must be differentiable too
        statistics = reference.statistics(x, call.eps, call.rms)[1:]
    bits = {"x": INPUT_GRAD, "residual": INPUT_GRAD, "weight": WEIGHT_GRAD, "bias": BIAS_GRAD}
    wanted = sum({bits[name] for name in call.needs})
    grads = _norm_backward(grad, grad_sum, x, *statistics, call.weight, wanted, call.rms)
    return dict(zip(bits, (grads[0], *grads), strict=True))


_norm_forward = Operator(
    f"norm_forward(Tensor x, {_COMMON}) -> (Tensor y, Tensor mean, Tensor rstd)",
    outputs=_forward_outputs,
    reference=reference.norm_forward,
    sharding=along_rows("x"),
)
_add_norm_forward = Operator(
    f"add_norm_forward(Tensor x, Tensor residual, {_COMMON})"
    " -> (Tensor y, Tensor total, Tensor mean, Tensor rstd)",
    outputs=_add_forward_outputs,
    reference=reference.add_norm_forward,
    sharding=along_rows("x", "residual"),
)
_norm_backward = Operator(
    "norm_backward(Tensor grad, Tensor? grad_sum, Tensor x, Tensor mean, Tensor rstd,"
    " Tensor? weight, int wanted, bool rms) -> (Tensor, Tensor, Tensor)",
    outputs=_backward_outputs,
    reference=reference.norm_backward,
    sharding=_backward_layouts,
)
norm = Operator(
    f"norm(Tensor x, {_COMMON}) -> Tensor",
    outputs=lambda *args: _forward_outputs(*args)[0],
    reference=reference.norm,
    forward=_norm_forward,
    saves=("x", "weight", "mean", "rstd"),
    backward=_gradients,
    autocast=_autocast_dtype,
    sharding=along_rows("x"),
    replayable=True,
)
add_norm = Operator(
    f"add_norm(Tensor x, Tensor residual, {_COMMON}) -> (Tensor, Tensor)",
    outputs=lambda *args: _add_forward_outputs(*args)[:2],
    reference=reference.add_norm,
    forward=_add_norm_forward,
    saves=("total", "weight", "mean", "rstd"),
    backward=_gradients,
    sharding=along_rows("x", "residual"),
    replayable=True,
)
gated_norm = Operator(
    "gated_norm(Tensor x, Tensor gate, Tensor? weight, float eps, int group_size, bool gate_first,"
    " bool sigmoid) -> Tensor",
    outputs=_gated_output,
    reference=reference.gated_norm,
    sharding=along_rows("x", "gate"),
    replayable=True,
)


class NormBuilder(OpBuilder):
    """Builds `layer_norm`, `rms_norm`, their `add_` forms, and `gated_rms_norm`."""

    NAME = "norm"
    sources = ("cpu/kernel.cpp",)
    operators = (norm, add_norm, gated_norm, _norm_forward, _add_norm_forward, _norm_backward)
