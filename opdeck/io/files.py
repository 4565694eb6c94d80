"""Reads and writes on a pool of threads, with direct I/O where the file system supports it.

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
    """One read or write of an `AsyncFiles`. Do not touch its tensor until `wait` returns."""

    def __init__(self, tensor: Tensor, file: File, is_read: bool, is_direct: bool) -> None:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not has_values(tensor):
            raise TypeError(
                f"only a plain tensor with values can be transferred, not {tensor!r:.40}"
            )
        self._file, self._is_read, self._tensor = file, is_read, tensor.detach()
        is_plain_memory = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        self._host = self._tensor
        if not (tensor.is_cpu and is_plain_memory):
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
        self._unfinished, self._lock, self._finished = 1, threading.Lock(), threading.Event()

    def wait(self) -> None:
        """Block until the transfer has finished.

        Raises:
            OSError: It failed, as on a full disk or a file that is too short for the tensor. The
                error names the path.
        """
        self._finish()
        self._is_waited_for = True
        if self._errors:
            raise self._errors[0]
        if self._is_read and self._host is not self._tensor:
            self._tensor.copy_(self._host)
        if self._is_read and not self._tensor.is_inference():
            torch.autograd.graph.increment_version(self._tensor)
        # AsyncFiles keeps this object until all earlier transfers have been waited for too.
        self._host = self._tensor = torch.empty(0, device="cpu")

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
                status = self._open(is_on_a_page=offset % _PAGE == 0)
                end = offset + size if size else 0
                grows = stat.S_ISREG(status.st_mode) and status.st_size < end
                if grows and self._is_read:
                    lack = f"{end} bytes are needed, and it has {status.st_size}"
                    raise OSError(errno.ENODATA, f"the file is too short: {lack}")
            # A file grows in order, so that its length never covers a byte that was not written.
            if grows:
                self._follow_earlier_growth(status)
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

    def _follow_earlier_growth(self, status: os.stat_result) -> None:
        earlier = _growing.get((status.st_dev, status.st_ino))
        if earlier and earlier._process == self._process and not earlier._finished.is_set():
            self._last_block = earlier._last_block
        _growing[status.st_dev, status.st_ino] = self

    def _submit(self, pool: ThreadPoolExecutor, *piece: int, after: Future[None] | None) -> None:
        self._last_block = pool.submit(self._move, after, *piece)
        with self._lock:
            self._unfinished += 1
        self._last_block.add_done_callback(self._count_down)

    def _count_down(self, block: Future[None] | None = None) -> None:
        """Called for each block, and once when all have been submitted."""
        with self._lock:
            if block and (error := block.exception()):
                self._errors.append(error)
            self._unfinished -= 1
            if self._unfinished:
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
                self._move_all(self._direct, aligned, pages, offset)
            self._move_all(self._plain, address + pages, size - pages, offset + pages)
        if aligned != address and self._is_read:
            ctypes.memmove(address, aligned, pages)

    def _move_all(self, descriptor: int, address: int, size: int, offset: int) -> None:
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
    """Moves tensors' bytes to and from files in the background.

    A tensor may have any device, layout and size. A file is a path or a descriptor; a descriptor
    keeps its position, and may be closed as soon as the call returns.

    Writes that lengthen a file do so in the order in which they were started, so a killed writer
    leaves a file that is too short, and never one with a hole. Other concurrent transfers have no
    order. A fork waits for the transfers in flight, and the child may go on using the same object.

    Use it as a context manager, or call `close`.

    Args:
        threads: The number of I/O threads.
        block_size: The bytes that a thread moves at a time.
        direct: Bypass the page cache, where the file system allows that.
    """

    def __init__(self, threads: int = 8, block_size: int = 4 << 20, *, direct: bool = True) -> None:
        if threads < 1 or block_size < 1:
            raise ValueError(f"threads and block_size must be positive: {threads}, {block_size}")
        self._threads, self._is_closed = threads, False
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork copies no thread
        self._block, self._is_direct = block_size + -block_size % _PAGE, direct
        self._pending: list[Transfer] = []

    def read(self, tensor: Tensor, file: File, offset: int = 0) -> Transfer:
        """Start to fill `tensor` from the bytes of `file` at `offset`."""
        return self._started(Transfer(tensor, file, True, self._is_direct), offset)

    def write(self, tensor: Tensor, file: File, offset: int = 0) -> Transfer:
        """Start to write the bytes of `tensor` to `file` at `offset`.

        The file is created if necessary. It is never truncated, and not synced to the disk. A
        descriptor in append mode is rejected, since the system would ignore the offset; Windows
        writes at the offset instead.
        """
        return self._started(Transfer(tensor, file, False, self._is_direct), offset)

    def wait(self) -> int:
        """Wait for every transfer that has not been waited for, and return how many there were.

        If any failed, this raises the first one's error once all have finished.
        """
        pending = [transfer for transfer in self._pending.copy() if not transfer._is_waited_for]
        for transfer in pending:
            transfer._finish()
        with contextlib.ExitStack() as stack:
            stack.callback(self._forget_those_waited_for)
            for transfer in pending:
                stack.callback(transfer.wait)
        return len(pending)

    def close(self) -> None:
        """Wait for all transfers, and stop the threads."""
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
