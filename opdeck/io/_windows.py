"""The functions of `_posix.py` on Windows, where Python has no `pread`.

A file is opened anew for overlapped I/O. Calls on the handles that Python opens would run one at a
time, and would move the position of the caller's descriptor.
"""

import ctypes
import errno
import msvcrt
import os
import sys
import threading
from ctypes import byref, c_size_t, c_void_p
from ctypes.wintypes import DWORD, HANDLE

assert sys.platform == "win32"  # so that type checkers elsewhere skip the rest

_GENERIC_READ, _GENERIC_WRITE = 0x8000_0000, 0x4000_0000
_FILE_READ_DATA, _FILE_WRITE_DATA, _FILE_READ_ATTRIBUTES = 0x1, 0x2, 0x80
_FILE_SHARE_ALL = 0x7  # reading, writing and deleting
_FILE_FLAG_OVERLAPPED, _FILE_FLAG_NO_BUFFERING = 0x4000_0000, 0x2000_0000
_FILE_ACCESS_INFORMATION = 8
_ERROR_HANDLE_EOF, _ERROR_IO_PENDING = 38, 997
_LARGEST_CALL = 16 << 20  # a call pins all its pages, and network drives refuse much more
_LONGEST_PATH = 32_768

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.ReOpenFile.restype = _kernel.CreateEventW.restype = HANDLE
_kernel.GetCurrentProcess.restype = HANDLE
_ntdll = ctypes.WinDLL("ntdll")
_resizing = threading.Lock()  # the process's working set


class _Overlapped(ctypes.Structure):
    _fields_ = (
        ("status", c_void_p),
        ("count", c_void_p),
        ("offset", ctypes.c_uint64),
        ("event", HANDLE),
    )


def most_descriptors() -> int:
    return 8192  # the C runtime's own limit


def open_path(path: str | os.PathLike[str], is_read: bool) -> int:
    first = os.open(path, (os.O_RDONLY if is_read else os.O_WRONLY | os.O_CREAT) | os.O_BINARY)
    try:
        return _reopen(first, is_read)
    finally:
        os.close(first)


def open_direct(path: str | os.PathLike[str], plain: int, is_read: bool) -> int:
    return _reopen(plain, is_read, _FILE_FLAG_NO_BUFFERING)


def duplicate(descriptor: int, is_read: bool) -> tuple[int, bool]:
    """Append mode is a feature of the C runtime and cannot be queried, so a write ignores it."""
    access, outcome = DWORD(), (c_void_p * 2)()
    _ntdll.NtQueryInformationFile(
        _handle(descriptor), outcome, byref(access), ctypes.sizeof(access), _FILE_ACCESS_INFORMATION
    )
    if not access.value & (_FILE_READ_DATA if is_read else _FILE_WRITE_DATA):
        raise OSError(errno.EBADF, f"it is not open for {'reading' if is_read else 'writing'}")
    return _reopen(descriptor, is_read), False


def move_some(descriptor: int, memory: memoryview, offset: int, is_read: bool) -> int:
    handle, count = _handle(descriptor), DWORD()
    start, size = byref(ctypes.c_char.from_buffer(memory)), min(memory.nbytes, _LARGEST_CALL)
    if not (event := _kernel.CreateEventW(None, True, False, None)):
        raise _last_error()
    try:
        request = _Overlapped(offset=offset, event=event)
        begin = _kernel.ReadFile if is_read else _kernel.WriteFile
        is_done = begin(handle, start, size, None, byref(request))
        if is_done or ctypes.get_last_error() == _ERROR_IO_PENDING:
            is_done = _kernel.GetOverlappedResult(handle, byref(request), byref(count), True)
        if not is_done and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
            raise _last_error()
    finally:
        _kernel.CloseHandle(HANDLE(event))
    return count.value


def name_of(descriptor: int) -> str:
    name = ctypes.create_unicode_buffer(_LONGEST_PATH)
    try:
        _kernel.GetFinalPathNameByHandleW(_handle(descriptor), name, len(name), 0)
    except OSError:
        name.value = ""
    return name.value or f"descriptor {descriptor}"


def lock_memory(address: int, size: int) -> None:
    """A process may lock no more than its minimum working set, so this raises that if necessary."""
    pages = c_void_p(address), c_size_t(size)
    with _resizing:
        if _kernel.VirtualLock(*pages):
            return
        process, least, most = HANDLE(_kernel.GetCurrentProcess()), c_size_t(), c_size_t()
        _kernel.GetProcessWorkingSetSize(process, byref(least), byref(most))
        larger = (c_size_t(limit.value + size + (1 << 20)) for limit in (least, most))
        if not (_kernel.SetProcessWorkingSetSize(process, *larger) and _kernel.VirtualLock(*pages)):
            raise _last_error()


def _reopen(descriptor: int, is_read: bool, flags: int = 0) -> int:
    access = DWORD(_GENERIC_READ if is_read else _GENERIC_WRITE | _FILE_READ_ATTRIBUTES)
    handle = _kernel.ReOpenFile(
        _handle(descriptor), access, _FILE_SHARE_ALL, flags | _FILE_FLAG_OVERLAPPED
    )
    if handle == HANDLE(-1).value:
        raise _last_error()
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _kernel.CloseHandle(HANDLE(handle))
        raise


def _handle(descriptor: int) -> HANDLE:
    return HANDLE(msvcrt.get_osfhandle(descriptor))


def _last_error() -> OSError:
    return ctypes.WinError(ctypes.get_last_error())
