"""The layout of a segment, which core.h shares.

A segment has one row of bytes for each rank: a header, then two slots that steps use in turn. A
rank cannot be two steps ahead of another, so it never overwrites a slot that is still being read.
"""

import torch
from torch import Tensor

HEADER_BYTES = 128
TIMED_OUT = "did not arrive"  # in the message of a step that may be tried again


def row_bytes(slot_bytes: int) -> int:
    return HEADER_BYTES + 2 * slot_bytes


def last_steps(segment: Tensor) -> Tensor:
    """The step that each rank posted last, modulo 2**32."""
    return segment.view(torch.int32)[:, 0]


def notes(segment: Tensor, step: int) -> Tensor:
    """What each rank posted: [tag, kind, rows, bytes in a row]."""
    first = 8 + 4 * (step % 2)
    return segment.view(torch.int64)[:, first : first + 4]


def slots(segment: Tensor, step: int) -> Tensor:
    return segment[:, HEADER_BYTES:].chunk(2, dim=1)[step % 2]
