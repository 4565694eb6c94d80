"""Makes "sim" without an index mean the current device.

torch takes it for device 0 on any device written in Python, so a thread that selects another gets
a mode that spells the index out.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch.overrides import TorchFunctionMode

from opdeck._utils import torch_internals as internals

from . import timeline

_Argument = TypeVar("_Argument")


class _WithIndex(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Iterable[type],
        args: internals.Args = (),
        kwargs: internals.Kwargs | None = None,
    ) -> object:
        if func is torch.Tensor.to:
            args = tuple(map(_indexed, args))
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _indexed(kwargs["device"])}
        return func(*args, **(kwargs or {}))


def set_device(device: timeline.Device) -> None:
    was_first = not timeline.index_of()
    timeline.select(device)
    timeline.keep_backward_on_this_thread()
    if was_first != (not timeline.index_of()):
        internals.set_lasting_mode(_WithIndex, is_on=was_first)


def _indexed(value: _Argument) -> _Argument | torch.device:
    is_bare = isinstance(value, (str, torch.device)) and str(value) == "sim"
    return torch.device("sim", timeline.index_of()) if is_bare else value
