"""One flat buffer for the state of many small CPU parameters, so that a step passes fewer tensors.

Each parameter's state stays a dict of tensors, which are views of the pack. The pack is only an
optimization: once anything else is found in those dicts, steps take the general path.
"""

from collections.abc import Mapping
from itertools import chain
from operator import is_

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES, on_huge_pages
from opdeck.op_builder import create_op_builder
from opdeck.op_builder.contract.kernel import NO_KERNEL, REFERENCE
from opdeck.op_builder.contract.target import target_for
from opdeck.ops._common.optimizers.reference import unpack

from .state import COMPENSATED, STATE_BITS, Group, State, StateLayout
from .views import Lists

_FEWEST_TENSORS = 8
_LARGEST_MEAN_SIZE = 1 << 16  # past this, the arithmetic hides the cost of handling a tensor


class Pack:
    def __init__(
        self,
        layout: StateLayout,
        states: Mapping[Tensor, State],
        group: Group,
        params: list[Tensor],
        columns: Lists,
    ) -> None:
        """Copy `columns`, the operator's lists of state, and put views into `states`."""
        *all_moments, _, all_offsets, all_steps = columns
        rows = [row for row in all_moments if row]
        moments = on_huge_pages(rows[0][0].new_empty(len(rows), sum(map(Tensor.numel, params))))
        torch.cat([t.detach().flatten() for row in rows for t in row], out=moments.view(-1))
        offsets = torch.cat(all_offsets) if all_offsets else None
        steps = torch.stack([step.reshape(()) for step in all_steps])
        self.tensors = (moments, steps) if offsets is None else (moments, offsets, steps)
        # Detached, so that each view counts its own versions.
        unpacked = unpack(layout.rule, params, moments, offsets, steps)
        self.columns = [[view.detach() for view in views] for views in unpacked]
        for key, views in zip(layout.all_keys(group), self.columns, strict=True):
            for param, view in zip(params, views, strict=False):
                states[param][key] = view
        self._params = params
        self._signature = self._signature_of(states, group)

    def is_for(self, params: list[Tensor]) -> bool:
        return len(params) == len(self._params) and all(map(is_, params, self._params))

    def holds(self, states: Mapping[Tensor, State], group: Group) -> bool:
        """Whether the pack is still all of its parameters' state, and all that the group needs."""
        return self._signature is not None and self._signature_of(states, group) == self._signature

    def _signature_of(
        self, states: Mapping[Tensor, State], group: Group
    ) -> tuple[list[int | None], list[int]] | None:
        # Looking a tensor up calls its `__hash__` in Python, so skip that if the keys are these.
        rows = states.values() if self.is_for(list(states)) else map(states.get, self._params)
        # Addresses, unlike identities, also show a tensor redirected through `.data` or `set_`.
        values = chain.from_iterable(map(dict.values, rows))  # type: ignore[arg-type]
        try:
            addresses = list(map(Tensor.data_ptr, values))
        except (TypeError, RuntimeError):  # no state, or a value that is not a dense tensor
            return None
        return list(map(group.get, ("amsgrad", COMPENSATED, STATE_BITS))), addresses


def make_pack(layout: StateLayout, states: Mapping[Tensor, State], group: Group) -> Pack | None:
    """Move the group's state into a pack, if that is faster. Nothing else may refer to it yet."""
    params = [param for param in group["params"] if states.get(param)]
    if not _is_worth_packing(params) or not _has_packed_kernel(layout.rule.name):
        return None
    keys = set(layout.keys_for(params[0], group))
    if any(states[param].keys() != keys for param in params):
        return None
    columns = layout.columns(states, params, group, {})
    *moments, compensations, offsets, _ = columns
    dtype = torch.uint8 if offsets else params[0].dtype
    if compensations or not all(_fits(column, params, dtype) for column in moments if column):
        return None
    return Pack(layout, states, group, params, columns)


def _is_worth_packing(params: list[Tensor]) -> bool:
    return (
        len(set(params)) == len(params) >= _FEWEST_TENSORS
        and params[0].dtype in FLOAT_TYPES
        and _fits(params, params, params[0].dtype)
        and sum(param.numel() for param in params) <= _LARGEST_MEAN_SIZE * len(params)
    )


def _has_packed_kernel(rule: str) -> bool:
    operators = create_op_builder(rule, target_for("cpu")).kernel().operators
    return operators[f"packed_{rule}_"] not in (REFERENCE, NO_KERNEL)


def _fits(tensors: list[Tensor], params: list[Tensor], dtype: torch.dtype) -> bool:
    return all(
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and (tensor.dtype, tensor.shape) == (dtype, param.shape)
        for tensor, param in zip(tensors, params, strict=True)
    )
