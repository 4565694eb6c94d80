"""Adam's state for each parameter, under torch's names."""

from collections.abc import Mapping
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from opdeck._tensors import HALF_TYPES, on_huge_pages

Group = dict[str, Any]
State = dict[str, Any]

COMPENSATED = "compensated"  # a group's option
_COMPENSATION = "compensation"
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
KEYS = (*_MOMENTS, _COMPENSATION, "step")  # in the operator's order


def keys_for(param: Tensor, group: Group) -> list[str]:
    used = (True, True, group["amsgrad"], _is_compensated(param, group), True)
    return list(compress(KEYS, used))


def columns(
    states: Mapping[Tensor, State],
    params: list[Tensor],
    group: Group,
    additions: dict[Tensor, State],
) -> list[list[Tensor]]:
    """The operator's five lists of state, for parameters of one dtype.

    State that does not exist yet is made in `additions`, so a refused step leaves none behind.
    """
    keys = keys_for(params[0], group)
    rows: list[Any] = list(map(states.get, params))
    try:
        found = {key: list(map(itemgetter(key), rows)) for key in keys}
    except (KeyError, TypeError):  # some state is incomplete, or None
        for param, row in zip(params, rows, strict=True):
            additions.setdefault(param, _completed(row or {}, param, keys))
        found = {key: [additions[param][key] for param in params] for key in keys}
    return [found.get(key, []) for key in KEYS]


def finish_loading(
    states: Mapping[Tensor, State], groups: list[Group], state_dict: dict[str, Any]
) -> None:
    """Mend what torch's loading leaves: step counts on the host, and moments cast to 16 bits."""
    for group, saved_group in zip(groups, state_dict["param_groups"], strict=True):
        for param, index in zip(group["params"], saved_group["params"], strict=True):
            if not (state := states.get(param)):
                continue
            state["step"] = state["step"].to(param.device, torch.float32)
            if _is_compensated(param, group):
                saved = state_dict["state"][index]
                for key in state.keys() & set(_MOMENTS):
                    state[key] = saved[key].to(param.device, torch.float32)


def _is_compensated(param: Tensor, group: Group) -> bool:
    return bool(group.get(COMPENSATED)) and param.dtype in HALF_TYPES


def _completed(state: State, param: Tensor, keys: list[str]) -> State:
    if state and (missing := {"step", *_MOMENTS[:2]} - state.keys()):
        raise RuntimeError(f"opdeck: a parameter's state is not Adam's: it lacks {sorted(missing)}")
    if not (param.is_floating_point() or param.is_complex()) or param.layout is not torch.strided:
        raise RuntimeError(
            f"opdeck: parameters must be dense floats, not {param.dtype} in {param.layout}"
        )
    state = state.copy() or {"step": torch.zeros((), dtype=torch.float32, device=param.device)}
    # In bf16, a moment that moves by a thousandth a step stops moving long before it is right.
    wide = _COMPENSATION in keys
    dtype = torch.float32 if wide else state.get("exp_avg", param).dtype
    for key in keys[:-1]:
        if key not in state:
            fresh = torch.empty_like(param, dtype=None if key == _COMPENSATION else dtype)
            state[key] = on_huge_pages(fresh).zero_()
        elif wide and key in _MOMENTS:
            state[key] = state[key].detach().to(dtype)
    return state
