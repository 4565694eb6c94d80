"""The shared-memory protocol in plain torch.

It is what the native kernel is checked against. Python cannot order its stores, so without the
native kernel real ranks use their process group instead.
"""

import time

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder.checks import require

from . import layout

_GATHER = 0  # the kind of a step; a sum's is 1, 2 or 3, by its dtype


def shared_sum(
    out: Tensor, x: Tensor, segment: Tensor, rank: int, step: int, tag: int, timeout: float
) -> None:
    first, *others = _meet(x.view(1, -1), segment, rank, step, tag, timeout, summed=True)
    total = first.float()
    for other in others:
        total = total + other.float()
    out.copy_(total.view(out.shape))


def shared_gather(
    out: Tensor, x: Tensor, segment: Tensor, rank: int, step: int, tag: int, timeout: float
) -> None:
    whole = torch.cat(_meet(x, segment, rank, step, tag, timeout, summed=False), dim=-1)
    posted, wanted = (t.shape[-1] * t.element_size() for t in (whole, out))
    fits = posted == wanted or not len(whole)
    require(
        fits, "the ranks posted rows of ", posted, " bytes in all, and out has rows of ", wanted
    )
    out.copy_(whole.reshape(out.shape))


def post(x: Tensor, segment: Tensor, rank: int, step: int, tag: int, summed: bool) -> None:
    data = x.flatten().view(torch.uint8)
    kind = 1 + FLOAT_TYPES.index(x.dtype) if summed else _GATHER
    note = [tag, kind, x.shape[:-1].numel(), x.shape[-1] * x.element_size()]
    layout.slots(segment, step)[rank, : len(data)] = data
    layout.notes(segment, step)[rank] = torch.tensor(note)
    layout.last_steps(segment)[rank] = (step + 2**31) % 2**32 - 2**31


def _meet(
    x: Tensor, segment: Tensor, rank: int, step: int, tag: int, timeout: float, summed: bool
) -> list[Tensor]:
    dtype, step, last = x.dtype, step % 2**32, int(layout.last_steps(segment)[rank]) % 2**32
    if step != last:
        require(step == (last + 1) % 2**32, "step ", step, " does not follow step ", last)
        post(x, segment, rank, step, tag, summed)
    deadline = time.monotonic() + timeout
    parts = []
    for other, slot in enumerate(layout.slots(segment, step)):
        while (step - int(layout.last_steps(segment)[other])) % 2**32 == 1:
            if time.monotonic() > deadline:
                raise RuntimeError(f"opdeck failed: rank {other} {layout.TIMED_OUT}")
            time.sleep(0)
        notes, compared = layout.notes(segment, step).tolist(), 4 if summed else 3
        require(
            notes[other][:compared] == notes[rank][:compared],
            f"rank {other} is in another collective than rank {rank}: all ranks must make the same "
            "calls, with the same shapes and dtypes",
        )
        rows, width = notes[other][2:]
        parts.append(slot[: rows * width].view(dtype).view(rows, width // dtype.itemsize))
    return parts
