"""Checks that a reference uses only what every device supports, by running it on meta tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdeck._utils.torch_internals import Args, Kwargs, tree_map_only

_LAZY_DEVICES_LACK = {Tensor.data_ptr: "a pointer", Tensor.untyped_storage: "a storage"}
# Each of these rules comes from a wrong result on PyTorch/XLA.
_UNPROMOTED = ("where", "__lshift__")
_DIVISIONS = ("__floordiv__", "__rfloordiv__", "__ifloordiv__", "floor_divide", "div", "div_")


class _Lazy(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> Any:
        if func in _LAZY_DEVICES_LACK:
            raise NotImplementedError(f"it takes {_LAZY_DEVICES_LACK[func]}")
        result = func(*args, **(kwargs or {}))
        if func is Tensor.view and result.dtype != args[0].dtype:
            raise NotImplementedError(f"it views {args[0].dtype} as {result.dtype}")
        if func.__name__ in _DIVISIONS and not result.is_floating_point():
            raise NotImplementedError("it divides integers, which a lazy device may do in fp32")
        if func.__name__ in _UNPROMOTED and len(kinds := _number_types(args)) > 1:
            raise NotImplementedError(f"{func.__name__} mixes {kinds}, which a device may refuse")
        if func is Tensor.__rshift__ and isinstance(args[1], Tensor):
            raise NotImplementedError("it shifts right by a tensor, which a device may get wrong")
        return result


def _number_types(args: Args) -> set[torch.dtype]:
    return {arg.dtype for arg in args if isinstance(arg, Tensor)} - {torch.bool}


def check_portable(name: str, reference: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Raise `AssertionError` if a lazy device could not trace the reference on these arguments."""
    meta_args = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
    try:
        with torch.no_grad(), _Lazy():
            reference(*meta_args)
    except (RuntimeError, TypeError) as error:
        raise AssertionError(f"{name}'s reference is not portable: {error}") from error
