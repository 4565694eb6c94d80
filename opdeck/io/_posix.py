"""The system calls behind a transfer on Linux and macOS. `_windows.py` has the same ones."""

import ctypes
import errno
import fcntl
import os
import sys

assert sys.platform != "win32"  # so that type checkers there skip the rest

_DIRECT = getattr(os, "O_DIRECT", 0)
_LARGEST_CALL = 1 << 30  # macOS refuses 2 GiB


def most_descriptors() -> int:
    return os.sysconf("SC_OPEN_MAX")


def open_path(path: str | os.PathLike[str], is_read: bool) -> int:
    return os.open(path, _flags(is_read), 0o600)


def open_direct(path: str | os.PathLike[str], plain: int, is_read: bool) -> int:
    """Open the file of `plain` again for direct I/O. Raises `OSError` if that is not possible."""
    descriptor = os.open(path, _flags(is_read) | _DIRECT, 0o600)
    try:
        if not os.path.sameopenfile(descriptor, plain):
            raise OSError(errno.ESTALE, "it has just been replaced")
        if hasattr(fcntl, "F_NOCACHE"):  # which macOS has instead
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def duplicate(descriptor: int, is_read: bool) -> tuple[int, bool]:
    """A duplicate of the caller's descriptor, and whether it is open for direct I/O."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if flags & os.O_APPEND and not is_read:
        raise OSError(errno.EINVAL, "it is open for appending, which ignores the offset")
    return os.dup(descriptor), bool(flags & _DIRECT)


def move_some(descriptor: int, memory: memoryview, offset: int, is_read: bool) -> int:
    """Read or write at `offset`, without moving the file's position. Returns the byte count."""
    return (os.preadv if is_read else os.pwritev)(descriptor, [memory[:_LARGEST_CALL]], offset)


def name_of(descriptor: int) -> str:
    return os.path.realpath(f"/dev/fd/{descriptor}")


def lock_memory(address: int, size: int) -> None:
    library = ctypes.CDLL(None, use_errno=True)
    if library.mlock(ctypes.c_void_p(address), ctypes.c_size_t(size)):
        number = ctypes.get_errno()
        raise OSError(number, f"{os.strerror(number)}; raise `ulimit -l`")


def _flags(is_read: bool) -> int:
    return os.O_RDONLY if is_read else os.O_WRONLY | os.O_CREAT
