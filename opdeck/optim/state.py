"""An optimizer's state for each parameter, under torch's names."""

from collections.abc import Mapping
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from opdeck._utils.tensors import HALF_TYPES, is_dtensor, on_huge_pages
from opdeck.ops._common.optimizers.rule import Rule

from . import eight_bit
from .eight_bit import OFFSETS

Group = dict[str, Any]  # one of torch's `param_groups`
State = dict[str, Tensor]

COMPENSATED, STATE_BITS = "compensated", "state_bits"  # a group's options
COMPENSATION = "compensation"
_NO_STATE: State = {}


def check_state_bits(bits: int) -> bool:
    """Check the option, and return whether the moments have 8 bits."""
    if bits not in (8, 32):
        raise ValueError(f"state_bits must be 8, or 32 for floats, not {bits!r}")
    return bits == 8


class StateLayout:
    """The keys of a rule's state. 8-bit moments have their own, so torch cannot misread them."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._floats = [moment.key for moment in rule.moments]
        self._codes = list(map(eight_bit.key_of, rule.moments))

    def all_keys(self, group: Group) -> list[str]:
        """Every key that the state may have, in the order of the operator's arguments."""
        is_coded = check_state_bits(group.get(STATE_BITS, 32))
        return [*(self._codes if is_coded else self._floats), COMPENSATION, OFFSETS, "step"]

    def keys_for(self, param: Tensor, group: Group) -> list[str]:
        """The keys that this parameter's state needs, under the group's options."""
        moments = (not moment.is_optional or group["amsgrad"] for moment in self.rule.moments)
        used = (*moments, _is_compensated(param, group), group.get(STATE_BITS) == 8, True)
        return list(compress(self.all_keys(group), used))

    def columns(
        self,
        states: Mapping[Tensor, State],
        params: list[Tensor],
        group: Group,
        additions: dict[Tensor, State],
    ) -> list[list[Tensor]]:
        """The operator's lists of state, for parameters of one dtype.

        State that does not exist yet is made in `additions`, so a failed step leaves none behind.
        """
        keys = self.keys_for(params[0], group)
        rows = list(map(states.get, params, repeat(_NO_STATE)))
        try:
            found = {key: list(map(itemgetter(key), rows)) for key in keys}
        except KeyError:  # some state is incomplete
            for param, row in zip(params, rows, strict=True):
                if param not in additions:
                    additions[param] = self._completed(row, param, keys, group)
            found = {key: [additions[param][key] for param in params] for key in keys}
        return [found.get(key, []) for key in self.all_keys(group)]

    def finish_loading(
        self, states: Mapping[Tensor, State], groups: list[Group], state_dict: StateDict
    ) -> None:
        """Correct torch's loading, which leaves step counts on the CPU and casts other state."""
        for group, saved_group in zip(groups, state_dict["param_groups"], strict=True):
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                if not (state := states.get(param)):
                    continue
                saved = state_dict["state"][index]
                state["step"] = torch.as_tensor(state["step"]).to(param.device, torch.float32)
                if _is_compensated(param, group):
                    for key in state.keys() & self._floats:
                        state[key] = saved[key].to(param.device, torch.float32)
                for key in state.keys() & {*self._codes, OFFSETS}:
                    state[key] = saved[key].to(param.device)
                if OFFSETS in state and is_dtensor(param):
                    state[OFFSETS] = eight_bit.sharded_like(state[OFFSETS], param)

    def _completed(self, state: State, param: Tensor, keys: list[str], group: Group) -> State:
        """A copy of `state` that has all of `keys`, with its moments converted if necessary."""
        own = self._codes if OFFSETS in state else self._floats
        required = {key for key, m in zip(own, self.rule.moments, strict=True) if not m.is_optional}
        if state and (missing := {"step", *required} - state.keys()):
            raise RuntimeError(
                f"opdeck: a parameter's state is not {self.rule.name.capitalize()}'s: it lacks "
                f"{sorted(missing)}"
            )
        if (
            not (param.is_floating_point() or param.is_complex())
            or param.layout is not torch.strided
        ):
            raise RuntimeError(
                f"opdeck: parameters must be dense floats, not {param.dtype} in {param.layout}"
            )
        state = state.copy() or {"step": torch.zeros((), dtype=torch.float32, device=param.device)}
        start = group.get("initial_accumulator_value", 0)
        # In bf16, a moment that moves by a thousandth a step stops moving long before it is right.
        wide = COMPENSATION in keys
        if wide and COMPENSATION not in state:
            state[COMPENSATION] = _filled(param, None, 0)
        if OFFSETS in keys:
            return eight_bit.encoded(self.rule, state, param, keys, start)
        if OFFSETS in state:
            state = eight_bit.decoded(self.rule, state, param)
        dtype = torch.float32 if wide else state.get(self._floats[0], param).dtype
        for key in filter(self._floats.__contains__, keys):
            if key not in state:
                state[key] = _filled(param, dtype, start)
            elif wide:
                state[key] = state[key].detach().to(dtype)
        return state


def _is_compensated(param: Tensor, group: Group) -> bool:
    return bool(group.get(COMPENSATED)) and param.dtype in HALF_TYPES


def _filled(param: Tensor, dtype: torch.dtype | None, value: float) -> Tensor:
    fresh = on_huge_pages(torch.empty_like(param, dtype=dtype))
    return fresh.fill_(complex(value, value) if param.is_complex() else value)
