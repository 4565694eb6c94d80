"""Host memory that a disk can read and write directly."""

import mmap
import warnings

import torch
from torch import Tensor

from opdeck._utils.tensors import on_huge_pages

from .system import calls


def page_aligned(nbytes: int) -> Tensor:
    """A uint8 tensor that starts on a page. Its memory is freed with the last view of it."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    memory = mmap.mmap(-1, max(nbytes, 1), **private)
    return on_huge_pages(torch.frombuffer(memory, dtype=torch.uint8), is_empty=False)[:nbytes]


def locked_empty(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialized CPU tensor that is page-aligned and locked in memory.

    `AsyncFiles` reads and writes it without a copy. If the system will lock no more memory, this
    warns, and the tensor is only aligned.

    Args:
        *size: The shape, as for `torch.empty`.
        dtype: The dtype.
    """
    if len(size) == 1 and isinstance(size[0], (tuple, list)):
        size = tuple(size[0])
    if min(size, default=0) < 0:
        raise ValueError(f"a size must not be negative: {list(size)}")
    data = page_aligned(torch.Size(size).numel() * dtype.itemsize)
    try:
        if data.numel():
            calls.lock_memory(data.data_ptr(), len(data))
    except OSError as error:
        warnings.warn(f"cannot lock memory: {error.strerror}", stacklevel=2)
    return data.view(dtype).view(size)
