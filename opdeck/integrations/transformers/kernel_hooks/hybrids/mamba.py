"""The selective scans of Mamba and Mamba-2, for a prompt and for a step, all on one operator."""

import math
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from opdeck._utils.tensors import Randn, tensors_in
from opdeck.op_builder.checks import ArgumentError
from opdeck.ops.selective_scan import SelectiveScanBuilder, selective_scan
from opdeck.ops.selective_scan.operators import selective_scan_

from .substitute import Arguments, Substitute

Scanned = Tensor | tuple[Tensor, Tensor] | None

_BATCH, _TOKENS, _HEADS, _HEAD_CHANNELS, _GROUPS, _SIZE = 2, 5, 4, 3, 2, 8
# A trial's dtype, and whether it has the optional arguments.
_KINDS = ((torch.float32, True), (torch.float32, False), (torch.bfloat16, True))


def _mamba2_prompt(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,  # only the order of stock's sums depends on it
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_final_states: bool,
) -> Scanned:
    """Returns the input's dtype as a step does, and not float32, so prefill and decoding agree."""
    batch, _, *by_head = hidden_states.shape
    state = hidden_states.new_zeros(batch, *by_head, B.shape[-1], dtype=torch.float32)
    if initial_states is not None:
        state.copy_(initial_states)
    try:
        y = selective_scan(
            *(hidden_states.flatten(2), dt, A, B, C, D),
            state=state.flatten(1, 2),
            dt_bias=dt_bias,
            dt_softplus=dt_softplus,
            dt_limit=dt_limit,
        ).unflatten(2, by_head)
    except ArgumentError:
        return None
    return (y, state) if return_final_states else y


def _mamba2_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    z: Tensor | None,
) -> Tensor | None:
    """The models expand each head's parameters over its channels, which this undoes."""
    expanded = [(dt, 2), (A, 1), (A, 2), (D, 1), (dt_bias, 1)]
    if not (
        all(t is None or _is_expanded(t, dim) for t, dim in expanded) and state.is_contiguous()
    ):
        return None
    try:
        return selective_scan(
            *(hidden_states.flatten(1)[:, None], dt[:, None, :, 0], A[:, 0, 0]),
            *(B[:, None], C[:, None], None if D is None else D[:, 0]),
            state=state.flatten(1, 2),
            gate=None if z is None else z.flatten(1)[:, None],
            dt_bias=None if dt_bias is None else dt_bias[:, 0],
            dt_softplus=dt_softplus,
        ).view(hidden_states.shape)
    except ArgumentError:
        return None


def _is_expanded(tensor: Tensor, dim: int) -> bool:
    return tensor.dim() > dim and (tensor.shape[dim] == 1 or tensor.stride(dim) == 0)


def _mamba_prompt(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    return_last_state: bool,
    use_mambapy: bool,  # these two choose among stock's ways to the same result
    use_associative_scan: bool,
) -> Scanned:
    """The token dimension is the last one in all of its tensors."""
    dtype = reduce(torch.promote_types, (t.dtype for t in tensors_in((hidden_states, D, z))))
    state = hidden_states.new_zeros(len(hidden_states), *A.shape, dtype=torch.float32)
    try:
        y = selective_scan(
            *(hidden_states.mT.to(dtype), dt.mT, A, B.mT[:, :, None], C.mT[:, :, None], D),
            state=state,
            gate=None if z is None else z.mT,
            dt_bias=delta_bias,
            dt_softplus=delta_softplus,
        ).mT
    except ArgumentError:
        return None
    return (y, state) if return_last_state else y


def _mamba_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    z: Tensor | None,
) -> Tensor | None:
    try:
        return selective_scan(
            *(hidden_states[:, None], dt[:, None], A, B[:, None, None], C[:, None, None], D),
            state=state,
            gate=None if z is None else z[:, None],
            dt_bias=dt_bias,
            dt_softplus=dt_softplus,
        )[:, 0]
    except ArgumentError:
        return None


def _mamba2_prompts(random: Randn) -> Iterator[Arguments]:
    for dtype, is_full in _KINDS:
        B, C = random(2, _BATCH, _TOKENS, _GROUPS, _SIZE).to(dtype)
        options = {
            "D": random(_HEADS).to(dtype),
            "dt_bias": random(_HEADS).to(dtype),
            "initial_states": random(_BATCH, _HEADS, _HEAD_CHANNELS, _SIZE),
            "dt_softplus": True,
            "dt_limit": (0.3, 1.5 if dtype is torch.float32 else math.inf),
            "return_final_states": True,
        }
        yield {
            "hidden_states": random(_BATCH, _TOKENS, _HEADS, _HEAD_CHANNELS).to(dtype),
            "dt": random(_BATCH, _TOKENS, _HEADS).to(dtype),
            "A": -random(_HEADS).exp(),
            "B": B,
            "C": C,
            "chunk_size": 4,
            **(options if is_full else {}),
        }


def _mamba2_steps(random: Randn) -> Iterator[Arguments]:
    def over_channels(dtype: torch.dtype, *shape: int) -> Tensor:
        return random(*shape, 1).to(dtype).expand(*shape, _HEAD_CHANNELS)

    for dtype, is_full in _KINDS:
        x, z = random(2, _BATCH, _HEADS, _HEAD_CHANNELS).to(dtype)
        B, C = random(2, _BATCH, _GROUPS, _SIZE).to(dtype)
        D, dt_bias = over_channels(dtype, 2, _HEADS)
        yield {
            "state": random(*x.shape, _SIZE),
            "hidden_states": x,
            "dt": over_channels(dtype, _BATCH, _HEADS),
            "A": (-random(_HEADS, 1, 1).exp()).expand(-1, _HEAD_CHANNELS, _SIZE),
            "B": B,
            "C": C,
            **({"D": D, "dt_bias": dt_bias, "dt_softplus": True, "z": z} if is_full else {}),
        }


def _mamba_prompts(random: Randn) -> Iterator[Arguments]:
    for dtype, is_full in _KINDS:
        x, dt, z = random(3, _BATCH, _HEADS, _TOKENS).to(dtype)
        B, C = random(2, _BATCH, _SIZE, _TOKENS).to(dtype)
        call = {"hidden_states": x, "dt": dt.abs(), "A": -random(_HEADS, _SIZE).exp(), "B": B}
        options = {"D": random(_HEADS), "z": z, "delta_bias": random(_HEADS)}
        flags = {"delta_softplus": is_full, "return_last_state": is_full}
        yield {**call, "C": C, **flags, **(options if is_full else {})}


def _mamba_steps(random: Randn) -> Iterator[Arguments]:
    for dtype, is_full in _KINDS:
        x, dt, z = random(3, _BATCH, _HEADS).to(dtype)
        B, C = random(2, _BATCH, _SIZE).to(dtype)
        call = {"hidden_states": x, "dt": dt, "A": -random(_HEADS, _SIZE).exp(), "B": B, "C": C}
        options = {"D": random(_HEADS), "z": z, "dt_bias": random(_HEADS), "dt_softplus": True}
        yield {"state": random(_BATCH, _HEADS, _SIZE), **call, **(options if is_full else {})}


SUBSTITUTES = tuple(
    Substitute(
        name,
        function,
        SelectiveScanBuilder,
        selective_scan_,
        trials,
        narrows_result=function is _mamba2_prompt,
    )
    for name, function, trials in (
        ("mamba2_chunk_scan", _mamba2_prompt, _mamba2_prompts),
        ("mamba2_selective_state_update", _mamba2_step, _mamba2_steps),
        ("mamba_selective_scan", _mamba_prompt, _mamba_prompts),
        ("mamba_selective_state_update", _mamba_step, _mamba_steps),
    )
)
