"""Reads and writes on a pool of threads, past the page cache where the file system allows.

The system calls release the GIL and take milliseconds each, so native code would gain nothing.
"""

import contextlib
import ctypes
import errno
import os
import stat
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values

from . import in_flight
from .memory import page_aligned
from .system import calls

File = str | os.PathLike[str] | int

_PAGE = 4096  # what direct I/O needs addresses, offsets and sizes to be multiples of
# The latest write that lengthens each file, by device and inode.
_growing: "weakref.WeakValueDictionary[tuple[int, int], Transfer]" = weakref.WeakValueDictionary()


class Transfer:
    """One read or write in flight. Leave its tensor alone until `wait` has returned."""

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
        self._is_direct, self._is_waited_for, self._process = is_direct, False, os.getpid()
        self._plain = -1  # a descriptor for any bytes
        self._direct: int | None = None  # and one for whole pages
        self._closing = contextlib.ExitStack()
        self._last_block: Future[None] | None = None
        self._errors: list[BaseException] = []
        self._left, self._lock, self._finished = 1, threading.Lock(), threading.Event()

    def wait(self) -> None:
        """Raises `OSError`, with the path, if it failed."""
        self._finish()
        self._is_waited_for = True
        if self._errors:
            raise self._errors[0]
        if self._is_read and self._host is not self._tensor:
            self._host = self._tensor.copy_(self._host)
        if self._is_read and not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)

    def _finish(self) -> None:
        if self._finished.is_set():
            return
        if self._process != os.getpid():
            self._errors.append(RuntimeError("the transfer goes on in the parent of this process"))
            return
        self._finished.wait()

    def _start(self, pool: ThreadPoolExecutor, offset: int, block: int) -> None:
        size, address = self._host.nbytes, self._host.data_ptr()
        try:
            in_flight.admit(self._finished)
            with self._naming_the_file():
                about = self._open(is_on_a_page=offset % _PAGE == 0)
                end = offset + size if size else 0
                grows = stat.S_ISREG(about.st_mode) and about.st_size < end
                if grows and self._is_read:
                    lack = f"{end} bytes are needed, and it has {about.st_size}"
                    raise OSError(errno.ENODATA, f"the file is too short: {lack}")
            # A file grows in order, so that its length never covers a byte that was not written.
            if grows:
                self._follow_earlier_growth(about)
                # The kernel sends the parts of one large write to the disk together. Memory that
                # is not aligned is copied a few blocks at a time, while earlier ones are written.
                block = size if self._direct is None or address % _PAGE == 0 else 4 * block
            for at in range(0, size, block):
                piece = (address + at, min(block, size - at), offset + at)
                self._submit(pool, *piece, after=self._last_block if grows else None)
        finally:
            self._count_down()

    def _open(self, is_on_a_page: bool) -> os.stat_result:
        file = self._file
        if isinstance(file, int):
            # The caller may close theirs, whose number the next file opened would then take.
            own, is_direct = calls.duplicate(file, self._is_read)
            self._plain = self._closed_at_the_end(own)
            if is_direct and is_on_a_page:
                self._direct = self._plain
        else:
            self._plain = self._closed_at_the_end(calls.open_path(file, self._is_read))
            if self._is_direct and is_on_a_page and self._host.nbytes >= _PAGE:
                with contextlib.suppress(OSError):  # tmpfs, for one, may not have it
                    direct = calls.open_direct(file, self._plain, self._is_read)
                    self._direct = self._closed_at_the_end(direct)
        return os.fstat(self._plain)

    def _closed_at_the_end(self, descriptor: int) -> int:
        self._closing.callback(os.close, descriptor)
        return descriptor

    def _follow_earlier_growth(self, about: os.stat_result) -> None:
        earlier = _growing.get((about.st_dev, about.st_ino))
        if earlier and earlier._process == self._process and not earlier._finished.is_set():
            self._last_block = earlier._last_block
        _growing[about.st_dev, about.st_ino] = self

    def _submit(self, pool: ThreadPoolExecutor, *piece: int, after: Future[None] | None) -> None:
        self._last_block = pool.submit(self._move, after, *piece)
        with self._lock:
            self._left += 1
        self._last_block.add_done_callback(self._count_down)

    def _count_down(self, block: Future[None] | None = None) -> None:
        """Called for each block, and once when all have been submitted."""
        with self._lock:
            if block and (error := block.exception()):
                self._errors.append(error)
            self._left -= 1
            if self._left:
                return
        self._last_block = None  # its callback refers back here, which would keep the tensor alive
        try:
            with self._naming_the_file():
                self._closing.close()
        except OSError as error:  # a network file system reports a failed write here
            self._errors.append(error)
        finally:
            self._finished.set()

    def _move(self, after: Future[None] | None, address: int, size: int, offset: int) -> None:
        pages = 0 if self._direct is None else size - size % _PAGE
        aligned = _bounce_buffer.address_for(pages) if pages and address % _PAGE else address
        if aligned != address and not self._is_read:
            ctypes.memmove(aligned, address, pages)
        with self._naming_the_file():
            if after:
                after.result()  # if it failed, writing on would leave a hole that reads as zeros
            if self._direct is not None:
                self._all_of(self._direct, aligned, pages, offset)
            self._all_of(self._plain, address + pages, size - pages, offset + pages)
        if aligned != address and self._is_read:
            ctypes.memmove(address, aligned, pages)

    def _all_of(self, descriptor: int, address: int, size: int, offset: int) -> None:
        rest = memoryview((ctypes.c_char * size).from_address(address))
        while rest.nbytes:
            count = calls.move_some(descriptor, rest, offset, self._is_read)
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
                name = calls.name_of(name if self._plain < 0 else self._plain)
            raise OSError(error.errno, error.strerror, os.fspath(name)) from None


class _BounceBuffer(threading.local):
    """Each thread's page-aligned memory, for tensors that are not aligned."""

    memory: Tensor | None = None

    def address_for(self, size: int) -> int:
        if self.memory is None or len(self.memory) < size:
            self.memory = page_aligned(size)
        return self.memory.data_ptr()


_bounce_buffer = _BounceBuffer()


class AsyncFiles:
    """Moves tensors' bytes to and from files, in blocks of `block_size` on `threads` threads.

    `direct=False` goes through the page cache. Writes that lengthen a file do so in the order in
    which they were started. Other transfers in flight together have no order.
    """

    def __init__(self, threads: int = 8, block_size: int = 4 << 20, *, direct: bool = True) -> None:
        if threads < 1 or block_size < 1:
            raise ValueError(f"threads and block_size must be positive: {threads}, {block_size}")
        self._threads, self._is_closed = threads, False
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork copies no thread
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
        pending = [transfer for transfer in self._pending.copy() if not transfer._is_waited_for]
        for transfer in pending:
            transfer._finish()
        with contextlib.ExitStack() as stack:
            stack.callback(self._forget_those_waited_for)
            for transfer in pending:
                stack.callback(transfer.wait)
        return len(pending)

    def close(self) -> None:
        self._is_closed = True
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown()
        self.wait()

    def __enter__(self) -> "AsyncFiles":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _started(self, transfer: Transfer, offset: int) -> Transfer:
        if offset < 0:
            raise ValueError(f"offset must not be negative, and is {offset}")
        if self._is_closed:
            raise RuntimeError("this AsyncFiles has been closed")
        with in_flight.starting:
            if (process := os.getpid()) not in self._pools:
                self._pools[process] = ThreadPoolExecutor(self._threads, "opdeck-io")
            transfer._start(self._pools[process], offset, self._block)
            self._forget_those_waited_for()
            self._pending.append(transfer)
        return transfer

    def _forget_those_waited_for(self) -> None:
        with in_flight.starting:
            while self._pending and self._pending[0]._is_waited_for:
                del self._pending[0]
