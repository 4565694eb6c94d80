"""The shared-memory protocol in plain torch.

It is what the native kernel is checked against. Python cannot order its stores, so without the
native kernel real ranks use their process group instead.
"""

import time

import torch
from torch import Tensor

from . import _layout

_GATHER = 0
_SUMS = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}


def shared_sum(
    out: Tensor, x: Tensor, segment: Tensor, rank: int, step: int, tag: int, timeout: float
) -> None:
    post(x.view(1, -1), segment, rank, step, tag, summed=True)
    first, *others = _collect(x.dtype, segment, rank, step, timeout)
    total = first.float()
    for other in others:
        total = total + other.float()
    out.copy_(total.view(out.shape))


def shared_gather(
    out: Tensor, x: Tensor, segment: Tensor, rank: int, step: int, tag: int, timeout: float
) -> None:
    post(x, segment, rank, step, tag, summed=False)
    out.copy_(torch.cat(_collect(x.dtype, segment, rank, step, timeout), dim=-1).view(out.shape))


def post(x: Tensor, segment: Tensor, rank: int, step: int, tag: int, summed: bool) -> None:
    data = x.flatten().view(torch.uint8)
    kind = _SUMS[x.dtype] if summed else _GATHER
    note = [tag, kind, x.shape[:-1].numel(), x.shape[-1] * x.element_size()]
    _layout.slots(segment, step)[rank, : len(data)] = data
    _layout.notes(segment, step)[rank] = torch.tensor(note)
    _layout.last_steps(segment)[rank] = (step + 2**31) % 2**32 - 2**31


def _collect(
    dtype: torch.dtype, segment: Tensor, rank: int, step: int, timeout: float
) -> list[Tensor]:
    deadline = time.monotonic() + timeout
    parts = []
    for other, slot in enumerate(_layout.slots(segment, step)):
        while (step - int(_layout.last_steps(segment)[other])) % 2**32 == 1:
            if time.monotonic() > deadline:
                raise RuntimeError(f"opdeck: rank {other} {_layout.TIMED_OUT}")
            time.sleep(0)
        notes = _layout.notes(segment, step).tolist()
        if notes[other][:3] != notes[rank][:3]:
            raise RuntimeError(f"opdeck: rank {other} is in another collective than rank {rank}")
        rows, width = notes[other][2:]
        parts.append(slot[: rows * width].view(dtype).view(rows, width // dtype.itemsize))
    return parts
