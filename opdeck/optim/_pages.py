"""Huge pages for state, all of which is read and written at every step."""

import ctypes
import mmap

from torch import Tensor

_HUGE_PAGE = 2 << 20


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Ask Linux for huge pages under a tensor that nothing has touched yet. It may say no."""
    if type(fresh) is Tensor and fresh.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        start = -(-fresh.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        size = (fresh.data_ptr() + fresh.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        if size > 0:
            advise = ctypes.CDLL(None).madvise
            advise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return fresh
