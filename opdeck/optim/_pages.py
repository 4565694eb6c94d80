"""Huge pages for state, all of which is read and written at every step."""

import ctypes
import mmap

from torch import Tensor

_HUGE_PAGE = 2 << 20


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Ask Linux for huge pages under a tensor whose contents are undefined. It may say no."""
    if type(fresh) is Tensor and fresh.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-fresh.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        size = (fresh.data_ptr() + fresh.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        if size > 0:
            advise = ctypes.CDLL(None).madvise
            # Memory that the allocator reuses is on small pages already, which are dropped first.
            for advice in (mmap.MADV_DONTNEED, mmap.MADV_HUGEPAGE):
                advise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
    return fresh
