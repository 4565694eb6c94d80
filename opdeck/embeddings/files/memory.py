"""Host memory for tables: huge pages, and a tensor's bytes without numpy."""

import ctypes
from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.tensors import on_huge_pages

_PIECE_BYTES = 16 << 20


def allocate(size: int, device: torch.device | str | None) -> Tensor:
    """A uint8 tensor of `size` zeros, on huge pages where the system has them."""
    with torch.inference_mode(False):  # or they could never be written outside that mode
        return on_huge_pages(torch.empty(size, dtype=torch.uint8, device=device)).zero_()


def byte_pieces(tensor: Tensor) -> Iterator[memoryview]:
    """The tensor's bytes, a few megabytes at a time. A piece is valid until the next is taken."""
    flat = tensor.detach().reshape(-1)
    for start in range(0, len(flat), step := _PIECE_BYTES // flat.element_size()):
        piece = flat[start : start + step].cpu().contiguous()
        yield memoryview((ctypes.c_ubyte * piece.nbytes).from_address(piece.data_ptr()))
