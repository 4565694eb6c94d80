"""The sigmoid and softplus of a mixer's gates, with the same bits for any number of tokens.

On the CPU, torch's own compute the values past the last whole vector in another way, and a
quantized layer magnifies that. Its `exp` and `log1p` treat all values alike. A graph could also
call torch's softplus only from Python, because of its `Scalar` arguments.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck._utils.torch_internals import Args, Kwargs, function_modes

GATES = frozenset({"sigmoid", "softplus"})


def _sigmoid(x: Tensor) -> Tensor:
    return (x.neg().exp() + 1).reciprocal()


def _softplus(x: Tensor) -> Tensor:
    return x.relu() + x.abs().neg().exp().log1p()


_FORMULAS: dict[object, Callable[[Tensor], Tensor]] = {
    Tensor.sigmoid: _sigmoid,
    torch.sigmoid: _sigmoid,
    F.softplus: _softplus,
}


class EvenGates(TorchFunctionMode):
    """It takes a mode, since a model calls `sigmoid` as a method of the tensor."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func in _FORMULAS and len(args) == 1 and not kwargs:
            (x,) = args
            if type(x) is Tensor and x.is_cpu and x.dtype in FLOAT_TYPES:
                return _FORMULAS[func](x.float()).to(x.dtype)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def without_even_gates() -> Iterator[None]:
    """For code that has no gate. A mode costs each look at a tensor's shape a call of Python."""
    modes = function_modes()
    if not (modes and isinstance(mode := modes[-1], EvenGates)):
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
