"""Memory for many long-lived tensors, which lie side by side on huge pages."""

import contextlib
import math
import mmap
import sys
import weakref

import torch
from torch import Tensor

_REGION_BYTES = 256 << 20
_LEAST_BYTES = 64 << 10  # a smaller tensor would waste much of its last page


class HugePages:
    """A tensor of a few megabytes that is allocated alone covers few whole huge pages, or none.

    Here each still has a storage of its own, whose memory goes back to the system when it is freed.
    """

    def __init__(self) -> None:
        self._region: mmap.mmap | None = None
        self._used = 0

    def empty(self, *shape: int) -> Tensor:
        """uint8, on the CPU."""
        size = math.prod(shape)
        if sys.platform != "linux" or size < _LEAST_BYTES:
            return torch.empty(shape, dtype=torch.uint8, device="cpu")
        span = size + -size % mmap.PAGESIZE
        if self._region is None or self._used + span > len(self._region):
            self._region = mmap.mmap(-1, max(span, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            self._used = 0
            with contextlib.suppress(OSError):  # the kernel may have been built without them
                self._region.madvise(mmap.MADV_HUGEPAGE)
        start, self._used = self._used, self._used + span
        share = memoryview(self._region)[start : start + size]
        freeing = weakref.finalize(share, _give_back, self._region, start, span)
        freeing.atexit = False
        return torch.frombuffer(share, dtype=torch.uint8).resize_(shape)  # unlike a view: no base


def _give_back(region: mmap.mmap, start: int, size: int) -> None:
    with contextlib.suppress(OSError):  # locked pages stay until the whole region goes
        region.madvise(mmap.MADV_DONTNEED, start, size)
