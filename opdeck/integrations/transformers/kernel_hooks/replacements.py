"""The computations that can replace a hooked module's code.

A replacement takes the operator to run, the module, the format of each result, and then the call's
own arguments. It returns None for arguments that the operator cannot take.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from opdeck.ops.activation.reference import KINDS

_GELU_TANH = KINDS.index("gelu_tanh")


class ResultFormat(NamedTuple):
    """The dtype and memory layout of the module's own result, which a replacement must match."""

    dtype: torch.dtype
    transposed: bool  # its second and third dimensions are swapped in memory, as heads often are


class Norm(Protocol):
    """A module has one of the two names for its epsilon."""

    weight: Tensor
    variance_epsilon: float
    eps: float


Run = Callable[..., Tensor]
ResultFormats = Sequence[ResultFormat]
Results = Tensor | tuple[Tensor, ...]
Replacement = Callable[..., Results | None]


def _in_form(form: ResultFormat, operator: Run, x: Tensor, *tables: Tensor) -> Tensor:
    """Run the operator, whose result is contiguous and in the dtype of `x`, to give that format."""
    if x.dtype is not form.dtype:
        x = x.to(torch.promote_types(x.dtype, form.dtype))
    if form.transposed:
        y = operator(x.transpose(1, 2), *[t.transpose(1, 2) for t in tables]).transpose(1, 2)
    else:
        y = operator(x, *tables)
    return y if y.dtype is form.dtype else y.to(form.dtype)


def _normalized(run: Run, module: Norm, form: ResultFormat, x: Tensor, weight: Tensor) -> Tensor:
    eps = module.variance_epsilon if "variance_epsilon" in module.__dict__ else module.eps

    def normalize(rows: Tensor) -> Tensor:
        # The operator saves its input for the backward pass. If the module's own code does not, a
        # caller may overwrite that input.
        needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        module_keeps_input = x.dtype is torch.float32 and x.requires_grad
        if needs_grad and rows.dtype is x.dtype and not module_keeps_input:
            rows = rows.clone()
        return run(rows, weight, None, eps, True)

    return _in_form(form, normalize, x)


def rms_norm(run: Run, module: Norm, forms: ResultFormats, hidden_states: Tensor) -> Tensor:
    return _normalized(run, module, forms[0], hidden_states, module.weight)


def zero_centered_norm(
    run: Run, module: Norm, forms: ResultFormats, hidden_states: Tensor
) -> Tensor:
    return _normalized(run, module, forms[0], hidden_states, 1 + module.weight.float())


def _gated_norm(
    activation: Run,
    run: Run,
    module: Norm,
    forms: ResultFormats,
    hidden_states: Tensor,
    gate: Tensor,
) -> Tensor:
    unrounded = ResultFormat(torch.float32, forms[0].transposed)
    normed = _normalized(run, module, unrounded, hidden_states, module.weight)
    return (normed * activation(gate.float())).to(forms[0].dtype)


silu_gated_norm = partial(_gated_norm, F.silu)
sigmoid_gated_norm = partial(_gated_norm, torch.sigmoid)


def rotary(
    run: Run,
    module: nn.Module,
    forms: ResultFormats,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor] | None:
    if cos.shape != sin.shape:
        return None
    if 2 * cos.shape[-1] == q.shape[-1]:  # one angle for each pair, as in GPT-OSS
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    if cos.requires_grad or sin.requires_grad:
        return None
    for dim in range(3):
        if cos.shape[dim] != 1 and not cos.shape[dim] == q.shape[dim] == k.shape[dim]:
            return None
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        run = partial(_rotate_with_gradient, run)
    return _in_form(forms[0], run, q, cos, sin), _in_form(forms[1], run, k, cos, sin)


def _rotate_with_gradient(run: Run, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rotation.apply(run, x, cos, sin)


class _Rotation(torch.autograd.Function):
    """Treats the tables as constants, so unlike the operator it need not save `x`."""

    @staticmethod
    def forward(ctx: FunctionCtx, run: Run, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.run = run  # type: ignore[attr-defined]
        ctx.save_for_backward(cos, sin)
        return run(x, cos, sin)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors  # type: ignore[attr-defined]
        backwards = -sin.roll(sin.shape[-1] // 2, -1)
        return None, ctx.run(grad, cos, backwards), None, None  # type: ignore[attr-defined]


def tanh_gelu(run: Run, module: nn.Module, forms: ResultFormats, input: Tensor) -> Tensor:
    return _in_form(forms[0], partial(_TanhGelu.apply, run), input)


class _TanhGelu(torch.autograd.Function):
    """The operator has no kernel for its gradient, and torch has one."""

    @staticmethod
    def forward(ctx: FunctionCtx, run: Run, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return run(x, None, _GELU_TANH, False)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[None, Tensor]:
        (x,) = ctx.saved_tensors  # type: ignore[attr-defined]
        return None, torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
