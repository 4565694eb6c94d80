"""One allocation for the state of many small CPU parameters, so that a step handles fewer tensors.

Each parameter's state stays a dict of tensors, which are views of the pack. A pack is only ever a
shortcut: once anything else is found in those dicts, steps take the general path.
"""

from collections.abc import Mapping, Sequence
from operator import is_

import torch
from torch import Tensor

from opdeck.ops.adam import reference

from . import _state
from ._pages import on_huge_pages
from ._state import Group, State

_FEWEST_TENSORS = 8
_LARGEST_MEAN_SIZE = 1 << 16  # past this, the arithmetic hides the cost of handling a tensor
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Pack:
    def __init__(self, params: list[Tensor], columns: list[list[Tensor]]) -> None:
        """Copy the state in `columns`, which are the operator's five lists."""
        rows = [row for row in columns[:3] if row]
        moments = on_huge_pages(params[0].new_empty(len(rows), sum(map(Tensor.numel, params))))
        torch.cat([t.detach().flatten() for row in rows for t in row], out=moments.view(-1))
        self.params = params
        self.tensors = moments, torch.stack([step.reshape(()) for step in columns[-1]])
        # Detached, so that each view counts its own versions.
        self.columns = [
            [view.detach() for view in views] for views in reference.unpack(params, *self.tensors)
        ]
        self._addresses = _addresses(self.columns)

    def is_for(self, params: list[Tensor]) -> bool:
        return len(params) == len(self.params) and all(map(is_, params, self.params))

    def holds(self, columns: list[list[Tensor]]) -> bool:
        """Addresses also show a tensor that was redirected through `.data` or `set_`."""
        try:
            return _addresses(columns) == self._addresses
        except (TypeError, RuntimeError):  # not a tensor, or one without memory
            return False


def pack(states: Mapping[Tensor, State], group: Group) -> Pack | None:
    """Move the group's state into a pack if that pays. Nobody else may hold the state yet."""
    params = [param for param in group["params"] if states.get(param)]
    if not _pays(params):
        return None
    missing: dict[Tensor, State] = {}
    columns = _state.columns(states, params, group, missing)
    if missing or columns[3] or not all(_fits(column, params) for column in columns[:3] if column):
        return None
    made = Pack(params, columns)
    for key, views in zip(_state.KEYS, made.columns, strict=True):
        for param, view in zip(params, views, strict=False):
            states[param][key] = view
    return made


def _pays(params: list[Tensor]) -> bool:
    return (
        len(set(params)) == len(params) >= _FEWEST_TENSORS
        and params[0].dtype in _DTYPES
        and _fits(params, params)
        and sum(param.numel() for param in params) <= _LARGEST_MEAN_SIZE * len(params)
    )


def _fits(tensors: list[Tensor], params: list[Tensor]) -> bool:
    return all(
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and (tensor.dtype, tensor.shape) == (params[0].dtype, param.shape)
        for tensor, param in zip(tensors, params, strict=True)
    )


def _addresses(columns: Sequence[list[Tensor]]) -> list[list[int]]:
    return [list(map(Tensor.data_ptr, column)) for column in columns]
