"""Host memory for tables: huge pages, and a tensor's bytes without numpy."""

import ctypes
import mmap
from collections.abc import Iterator

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_PIECE_BYTES = 16 << 20


def allocate(size: int, device: torch.device | str | None) -> Tensor:
    """`size` zero bytes."""
    with torch.inference_mode(False):  # or they could never be written outside that mode
        weights = torch.empty(size, dtype=torch.uint8, device=device)
        ask_for_huge_pages(weights)
        return weights.zero_()


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not torch._subclasses.fake_tensor.is_fake(tensor)


def ask_for_huge_pages(tensor: Tensor) -> None:
    """On small pages, nearly every random lookup also misses the TLB."""
    if not (hasattr(mmap, "MADV_HUGEPAGE") and tensor.is_cpu and has_values(tensor)):
        return
    start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE
    size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def byte_pieces(tensor: Tensor) -> Iterator[memoryview]:
    """The tensor's bytes, a few megabytes at a time. A piece is valid until the next is taken."""
    flat = tensor.detach().reshape(-1)
    for start in range(0, len(flat), step := _PIECE_BYTES // flat.element_size()):
        piece = flat[start : start + step].cpu().contiguous()
        yield memoryview((ctypes.c_ubyte * piece.nbytes).from_address(piece.data_ptr()))
