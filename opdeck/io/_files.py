"""Reads and writes on a pool of threads, past the page cache where the file system allows.

The system calls release the GIL and take milliseconds each, so native code would gain nothing.
"""

import contextlib
import ctypes
import errno
import os
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from opdeck._tensors import has_values

from ._memory import page_aligned

File = str | os.PathLike[str] | int

_PAGE = 4096  # what direct I/O needs addresses, offsets and sizes to be multiples of
_DIRECT = getattr(os, "O_DIRECT", 0)
_own = threading.local()  # each thread's aligned buffer


class Transfer:
    """One read or write that is under way. Leave its tensor alone until `wait` has returned."""

    def __init__(self, tensor: Tensor, file: File, is_read: bool, is_direct: bool) -> None:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not has_values(tensor):
            raise TypeError(
                f"only a plain tensor with values can be transferred, not {tensor!r:.40}"
            )
        self._file, self._is_read, self._tensor = file, is_read, tensor.detach()
        is_bare = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        self._host = self._tensor
        if not (tensor.is_cpu and is_bare):
            self._host = page_aligned(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
            if not is_read:
                self._host.copy_(self._tensor)
        if tensor.nbytes and not self._host.data_ptr():
            raise ValueError("the tensor's memory has been freed")
        self._parts: list[Future[None]] = []
        self._closing = contextlib.ExitStack()
        self._left, self._lock = 0, threading.Lock()
        self._is_direct, self._is_over = is_direct, False

    def wait(self) -> None:
        """Raises `OSError`, with the path, if it failed."""
        wait(self._parts)
        self._is_over = True
        for part in self._parts:
            part.result()
        if self._is_read and self._host is not self._tensor:
            self._host = self._tensor.copy_(self._host)
        if self._is_read and not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)

    def _start(self, pool: ThreadPoolExecutor, offset: int, block: int) -> None:
        size = self._host.nbytes
        with self._naming_the_file(), contextlib.ExitStack() as stack:
            plain, direct = self._open(stack, offset + size if size else 0)
            starts = range(0, size, block)
            self._closing, self._left = stack.pop_all() if size else self._closing, len(starts)
        direct = direct if offset % _PAGE == 0 else None
        for at in starts:
            piece = (self._host.data_ptr() + at, min(block, size - at), offset + at)
            self._parts.append(pool.submit(self._move, plain, direct, *piece))

    def _open(self, stack: contextlib.ExitStack, end: int) -> tuple[int, int | None]:
        """A descriptor for any bytes, and one for whole pages if there is one."""
        file, direct = self._file, None
        if isinstance(file, int):  # the caller's, which may be for direct I/O
            plain = direct = file
        else:
            flags = os.O_RDONLY if self._is_read else os.O_WRONLY | os.O_CREAT
            stack.callback(os.close, plain := os.open(file, flags, 0o600))
            with contextlib.suppress(OSError):  # tmpfs, for one, may not have it
                if self._is_direct and _DIRECT and self._host.nbytes >= _PAGE:
                    stack.callback(os.close, direct := os.open(file, flags | _DIRECT))
        about = os.fstat(plain)
        if stat.S_ISREG(about.st_mode) and about.st_size < end:
            if self._is_read:
                raise OSError(errno.ENODATA, f"{end} bytes are needed, and it has {about.st_size}")
            if direct is not None and not isinstance(file, int):  # growing writes go one by one
                os.posix_fallocate(plain, about.st_size, end - about.st_size)
        return plain, direct

    def _move(self, plain: int, direct: int | None, address: int, size: int, offset: int) -> None:
        try:
            with self._naming_the_file():
                pages = 0 if direct is None else size - size % _PAGE
                if pages and address % _PAGE:
                    self._through_a_buffer(direct, address, pages, offset)
                elif pages:
                    self._all_of(direct, address, pages, offset)
                self._all_of(plain, address + pages, size - pages, offset + pages)
        finally:
            with self._lock, self._naming_the_file():
                self._left -= 1
                if not self._left:
                    self._closing.close()

    def _through_a_buffer(self, descriptor: Any, address: int, size: int, offset: int) -> None:
        if len(getattr(_own, "buffer", ())) < size:
            _own.buffer = page_aligned(size)
        aligned = _own.buffer.data_ptr()
        if not self._is_read:
            ctypes.memmove(aligned, address, size)
        self._all_of(descriptor, aligned, size, offset)
        if self._is_read:
            ctypes.memmove(address, aligned, size)

    def _all_of(self, descriptor: Any, address: int, size: int, offset: int) -> None:
        rest = memoryview((ctypes.c_char * size).from_address(address))
        while rest.nbytes:
            count = (os.preadv if self._is_read else os.pwritev)(descriptor, [rest], offset)
            if not count:
                raise OSError(errno.ENODATA, f"it ends at byte {offset}")
            rest, offset = rest[count:], offset + count

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            name = self._file
            if isinstance(name, int):
                name = os.path.realpath(f"/dev/fd/{name}")
            raise OSError(error.errno, error.strerror, os.fspath(name)) from None


class AsyncFiles:
    """Moves tensors' bytes to and from files, in blocks of `block_size` on `threads` threads.

    `direct=False` goes through the page cache. Transfers under way together have no order.
    """

    def __init__(self, threads: int = 8, block_size: int = 4 << 20, *, direct: bool = True) -> None:
        if threads < 1 or block_size < 1:
            raise ValueError(f"threads and block_size must be positive: {threads}, {block_size}")
        self._pool = ThreadPoolExecutor(threads, "opdeck-io")
        self._block, self._is_direct = block_size + -block_size % _PAGE, direct
        self._pending: list[Transfer] = []

    def read(self, tensor: Tensor, file: File, offset: int = 0) -> Transfer:
        """Starts to fill `tensor`, on any device, from a path or a descriptor."""
        return self._started(Transfer(tensor, file, True, self._is_direct), offset)

    def write(self, tensor: Tensor, file: File, offset: int = 0) -> Transfer:
        """Starts to write `tensor`. The file is made if need be, and is never cut short."""
        return self._started(Transfer(tensor, file, False, self._is_direct), offset)

    def wait(self) -> int:
        """Waits for each transfer not yet waited for, and counts them or raises the first error."""
        pending, self._pending = [each for each in self._pending if not each._is_over], []
        wait([part for transfer in pending for part in transfer._parts])
        with contextlib.ExitStack() as stack:
            for transfer in pending:
                stack.callback(transfer.wait)
        return len(pending)

    def close(self) -> None:
        self._pool.shutdown()
        self.wait()

    def __enter__(self) -> "AsyncFiles":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _started(self, transfer: Transfer, offset: int) -> Transfer:
        if offset < 0:
            raise ValueError(f"offset must not be negative, and is {offset}")
        transfer._start(self._pool, offset, self._block)
        while self._pending and self._pending[0]._is_over:
            del self._pending[0]
        self._pending.append(transfer)
        return transfer
