"""Replaces the torch calls that would synchronize with the host during a device's capture.

A tensor that is made from Python numbers becomes a constant, which is copied to the device only
once. `grouped_mm` runs as a batched product.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, grouped_product

_Results = TypeVar("_Results")


def capturable(function: Callable[[], _Results]) -> Callable[[], _Results]:
    """Wraps `function`. Call the result once before the capture, and keep it with the graph."""
    mode = _WithoutWaits()

    def call() -> _Results:
        with mode:
            return function()

    return call


class _WithoutWaits(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._constants: dict[str, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and args and _is_python_data(args[0]):
            if (key := repr((args, kwargs))) not in self._constants:
                self._constants[key] = func(*args, **kwargs)
            return self._constants[key].clone()
        if func is grouped_product and _has_groups_of_rows(args, kwargs):
            return _product_by_groups(args[0], args[1], kwargs["offs"])
        return func(*args, **kwargs)


def _is_python_data(value: object) -> bool:
    return isinstance(value, (int, float, list, tuple)) and not tensors_in(value)


def _has_groups_of_rows(args: Args, kwargs: Kwargs) -> bool:
    options = {name for name, value in kwargs.items() if value is not None}
    return options == {"offs"} and [arg.dim() for arg in args] == [2, 3]


def _product_by_groups(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """`grouped_mm` without reading `ends` on the host, as torch's does on most devices."""
    each = torch.arange(len(rows), device=rows.device)
    groups = (ends[:-1] <= each[:, None]).sum(1)
    # Copying a matrix for a row moves three times its bytes. The other way reads every matrix once.
    if 3 * len(rows) < len(matrices):
        return torch.bmm(matrices.mT[groups], rows[:, :, None])[:, :, 0]
    return torch.bmm(rows.expand(len(matrices), -1, -1), matrices)[groups, each]
