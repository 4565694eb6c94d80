"""DeepSpeed's `async_io`, `pin_memory` and `utils` extensions."""

import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.io import AsyncFiles, locked_empty

__all__ = ["aio_handle", "aio_read", "aio_write", "cast_to_byte_tensor", "pin_handle"]

_File = str | os.PathLike[str] | int
_MAX_THREADS, _MIN_BLOCK = 16, 1 << 20
_locked: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


class pin_handle:
    """Memory is released with its last tensor, so a tensor stays valid after it is "freed"."""

    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: Tensor) -> Tensor:
        tensor = locked_empty(num_elem, dtype=example_tensor.dtype)
        storage = tensor.untyped_storage()
        _locked[storage.data_ptr()] = storage
        return tensor

    def free_cpu_locked_tensor(self, tensor: Tensor) -> bool:
        return self.free_cpu_locked_tensor_by_ptr(tensor.data_ptr())

    def free_cpu_locked_tensor_by_ptr(self, address: int) -> bool:
        return _locked.pop(address, None) is not None

    def is_pinned(self, buffer: Tensor) -> bool:
        is_ours = buffer.is_cpu and buffer.untyped_storage().data_ptr() in _locked
        return is_ours or get_accelerator().is_pinned(buffer)


class aio_handle(pin_handle):
    """Uses a thread for each request that libaio would have in flight."""

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        threads = min(queue_depth * intra_op_parallelism, _MAX_THREADS)
        self._files = AsyncFiles(threads, max(block_size, _MIN_BLOCK))
        self.get_block_size = lambda: block_size
        self.get_queue_depth = lambda: queue_depth
        self.get_single_submit = lambda: single_submit
        self.get_overlap_events = lambda: overlap_events
        self.get_intra_op_parallelism = lambda: intra_op_parallelism
        self.get_alignment = lambda: 512 * intra_op_parallelism

    def async_pread(self, buffer: Tensor, filename: _File, file_offset: int = 0) -> int:
        self._files.read(buffer, filename, file_offset)
        return 0

    def async_pwrite(
        self,
        buffer: Tensor,
        filename: _File | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        if (file := filename if fd is None else fd) is None:
            raise TypeError("async_pwrite needs a filename or an fd")
        self._files.write(buffer, file, file_offset)
        return 0

    def wait(self) -> int:
        return self._files.wait()

    def sync_pread(self, buffer: Tensor, filename: _File, file_offset: int = 0) -> int:
        self.async_pread(buffer, filename, file_offset)
        return self.wait()

    def sync_pwrite(self, buffer: Tensor, filename: _File, file_offset: int = 0) -> int:
        self.async_pwrite(buffer, filename, file_offset)
        return self.wait()

    def read(self, buffer: Tensor, filename: _File, validate: bool, file_offset: int = 0) -> int:
        self._files.read(buffer, filename, file_offset).wait()
        return 0

    def write(self, buffer: Tensor, filename: _File, validate: bool, file_offset: int = 0) -> int:
        self._files.write(buffer, filename, file_offset).wait()
        return 0

    def pread(
        self, buffer: Tensor, filename: _File, validate: bool, *rest: int, **named: int
    ) -> int:
        is_async, offset = _mode(*rest, **named)
        return (self.async_pread if is_async else self.sync_pread)(buffer, filename, offset)

    def pwrite(
        self, buffer: Tensor, filename: _File, validate: bool, *rest: int, **named: int
    ) -> int:
        is_async, offset = _mode(*rest, **named)
        return (self.async_pwrite if is_async else self.sync_pwrite)(buffer, filename, offset)


def _mode(is_async: int = False, file_offset: int = 0, **named: int) -> tuple[bool, int]:
    return bool(named.get("async", is_async)), file_offset  # a keyword in Python, not in pybind


def aio_read(
    buffer: Tensor, filename: _File, block_size: int, queue_depth: int, *rest: bool
) -> int:
    return aio_handle(block_size, queue_depth).read(buffer, filename, False)


def aio_write(
    buffer: Tensor, filename: _File, block_size: int, queue_depth: int, *rest: bool
) -> int:
    return aio_handle(block_size, queue_depth).write(buffer, filename, False)


def cast_to_byte_tensor(tensors: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    return _as_bytes(tensors) if isinstance(tensors, Tensor) else list(map(_as_bytes, tensors))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
