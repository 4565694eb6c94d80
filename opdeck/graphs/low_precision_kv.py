"""The keys or values of a low-precision KV cache, as a model's code sees them.

The cache's `update` returns a wrapper tensor with the model's dtype. opdeck's attention reads the
stored form through it, and any other use converts the layer to the model's dtype first.

This module is in `graphs` because `PositionTracer` skips this package's frames when it looks for
the code that used a tensor.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from opdeck._utils.devices import is_eager
from opdeck._utils.torch_internals import (
    Args,
    Kwargs,
    make_wrapper,
    tree_map_only,
    without_subclass_functions,
)
from opdeck.ops.attention import narrow

from .position.tracer import with_padding_of

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "is_cpu", "is_nested")
_WITHOUT_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.__len__),
}


def wrap_stored(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that appears to have that dtype, with the values that are stored."""
    if stored.dtype is dtype:
        return stored
    if torch.compiler.is_compiling() or not is_eager(stored.device.type):
        return _widened(stored, dtype)  # their compilers fuse that into its readers
    shape = (*stored.shape[:-1], narrow.head_size(stored))
    heads = make_wrapper(LowPrecisionKV, shape, dtype=dtype, device=stored.device)
    heads._stored, heads._wide = stored, None
    return with_padding_of(stored, heads)


def as_stored(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor] | None:
    """The stored keys and values, for a kernel to read.

    Returns None if either has been converted already, since the model may have changed that copy.
    """
    if not (type(key) is LowPrecisionKV and type(value) is LowPrecisionKV):
        return None
    is_unused = key._wide is None and value._wide is None
    is_alike = key._stored.dtype is value._stored.dtype
    return (key._stored, value._stored) if is_unused and is_alike else None


def as_plain(heads: Tensor) -> Tensor:
    return heads.plain() if type(heads) is LowPrecisionKV else heads


def _widened(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return with_padding_of(stored, narrow.widen(stored, dtype).contiguous())


class CachedKV(Tensor):
    """Keys or values that have a shape, a dtype and a device, but no memory of their own.

    Any use of their values goes through `plain`, which a subclass defines.
    """

    def plain(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func in _WITHOUT_VALUES:
            with without_subclass_functions():
                return func(*args, **kwargs or {})
        if not kwargs and _changes_nothing(func, args):
            return args[0]
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    # For the functions that bypass `__torch_function__`, such as `torch.tensor`.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


class LowPrecisionKV(CachedKV):
    """It converts the stored tensor to its own dtype at the first use of its values."""

    _stored: Tensor
    _wide: Tensor | None

    def plain(self) -> Tensor:
        if self._wide is None:
            self._wide = _widened(self._stored, self.dtype)
        return self._wide


def _changes_nothing(func: Callable[..., object], args: Args) -> bool:
    if func is Tensor.to and len(args) == 2 and isinstance(args[1], (torch.device, torch.dtype)):
        return args[1] in (args[0].device, args[0].dtype)
    return func is Tensor.contiguous
