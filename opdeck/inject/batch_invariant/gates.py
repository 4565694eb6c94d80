"""Elementwise functions that give a value the same bits at any index of a tensor.

On the CPU, some of torch's own compute the values after a thread's last whole SIMD vector in
another way. Its `exp`, `log1p` and `tanh` treat all values alike, so these are built from them. A
graph could also call torch's softplus only from Python, because of its `Scalar` arguments.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, FunctionType
from typing import ClassVar, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from opdeck._utils.tensors import FLOAT_TYPES, HALF_TYPES, tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, function_modes, skip_frames
from opdeck.graphs.guards.trace import is_library_function, is_user_object
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.activations import suits_activation_kernel
from opdeck.ops.activation.operators import bias_activation
from opdeck.ops.activation.reference import KINDS

# Code that names none of these calls nothing that is replaced here.
GATES = frozenset({"sigmoid", "softplus", "silu", "gelu", "rsqrt", "view_as_complex"})

# It takes the arguments of torch's function, and gives None to leave the call to that.
Substitute = Callable[..., Tensor | None]

_GELUS: dict[object, str] = {"none": "gelu", "tanh": "gelu_tanh"}


def is_on_host(*arguments: object) -> bool:
    return any(tensor.is_cpu for tensor in tensors_in(arguments)[:1])


def is_plain_float(x: object) -> TypeGuard[Tensor]:
    if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter):
        return False
    return x.is_cpu and x.dtype in FLOAT_TYPES and x.layout is torch.strided and not x.is_nested


def _sigmoid(x: object = None, /, **others: object) -> Tensor | None:
    if others or not is_plain_float(x):
        return None
    return x.float().neg().exp_().add_(1).reciprocal_().to(x.dtype)


def _softplus(
    x: object = None, /, beta: object = 1, threshold: object = 20, **others: object
) -> Tensor | None:
    if others or (beta, threshold) != (1, 20) or not is_plain_float(x):
        return None
    wide = x.float()
    return (wide.relu() + wide.abs().neg().exp().log1p()).to(x.dtype)


def _rsqrt(x: object = None, /, **others: object) -> Tensor | None:
    if others or not is_plain_float(x) or x.dtype not in HALF_TYPES:
        return None
    return x.float().rsqrt().to(x.dtype)


def _silu(x: object, /, inplace: bool = False) -> Tensor | None:
    return None if inplace else _activated(x, "silu")


def _gelu(x: object = None, /, approximate: object = "none", **others: object) -> Tensor | None:
    return None if others or approximate not in _GELUS else _activated(x, _GELUS[approximate])


def _activated(x: object, kind: str) -> Tensor | None:
    if not is_plain_float(x):
        return None
    if suits_activation_kernel(x):
        return bias_activation(x, None, KINDS.index(kind), False)
    if x.dim() and suits_activation_kernel(rows := x.contiguous()):  # the layout must be torch's
        return torch.empty_like(x).copy_(bias_activation(rows, None, KINDS.index(kind), False))
    return None


def _complex_product(x: object = None, y: object = None, /, **others: object) -> Tensor | None:
    """As in some rotary embeddings. torch uses fused multiply-adds for only some of the values."""
    if others or type(x) is not Tensor or type(y) is not Tensor:
        return None
    if not (x.dtype is y.dtype is torch.complex64 and x.is_cpu):
        return None
    if not x.layout is y.layout is torch.strided or x.is_nested or y.is_nested:
        return None
    return torch.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _within_patch(func: Callable[..., object], caller: FrameType | None) -> Callable[..., object]:
    """Returns torch's own function if `func` is a user's patch around it.

    A Python function of torch's hands a mode whatever is bound to its name, which may be the patch.
    That is running already, and must not run twice.
    """
    is_patch = is_user_object(func) or (
        type(func) is FunctionType and not is_library_function(func)
    )
    if not is_patch or caller is None or caller.f_code.co_freevars:
        return func
    own = FunctionType(caller.f_code, caller.f_globals)  # torch passes every argument
    return own if is_library_function(own) else func


class BatchInvariantGates(TorchFunctionMode):
    """This has to be a mode, since a model calls `sigmoid` as a method of the tensor."""

    substitutes: ClassVar[Mapping[object, Substitute]] = {
        **dict.fromkeys((torch.sigmoid, Tensor.sigmoid), _sigmoid),
        **dict.fromkeys((torch.rsqrt, Tensor.rsqrt), _rsqrt),
        **dict.fromkeys((torch.mul, Tensor.mul), _complex_product),
        F.softplus: _softplus,
        F.silu: _silu,
        F.gelu: _gelu,
    }

    @skip_frames
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # it traces this for a compiled callback or assistant
            return func(*args, **kwargs)
        if (frame := sys._getframe(1)).f_code is handle_torch_function.__code__:
            func = _within_patch(func, frame.f_back)
        substitute = self.substitutes.get(func)
        # The model's code may turn gradients or autocast on.
        result = substitute(*args, **kwargs) if substitute and is_plain_inference() else None
        return func(*args, **kwargs) if result is None else result


@contextlib.contextmanager
def without_invariant_gates() -> Iterator[None]:
    """Lifts the mode for code that has no gate, since it slows even reading a tensor's shape."""
    modes = function_modes()
    if not (modes and isinstance(mode := modes[-1], BatchInvariantGates)):
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
