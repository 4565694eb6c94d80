"""This process's resident memory, and its peak since the last reset."""

import contextlib
import ctypes
import os
import sys
import time
from pathlib import Path
from threading import Thread

import torch

PROC = Path("/proc/self")
# On these systems torch allocates with mimalloc, which keeps a freed tensor's pages.
_HAS_MIMALLOC = sys.platform == "win32" or (sys.platform == "linux" and os.uname()[4] == "aarch64")
_TOO_MANY_BYTES = 2**48 - 2**28  # more than is free in 48 bits, but few enough for mimalloc to try
_SAMPLE_SECONDS = 0.02 if _HAS_MIMALLOC else 0.002  # mimalloc keeps a peak's pages for 0.1 s


class _Peak:
    """Linux keeps the peak and can reset it. Elsewhere a thread samples from the first reset on."""

    def __init__(self) -> None:
        self.seen = 0
        self.stale_mark = 0  # a high-water mark that could not be reset tells nothing until passed
        self.sampler: Thread | None = None

    def read(self, purge: bool = _HAS_MIMALLOC) -> tuple[int, int]:
        if purge:
            self.read(purge=False)  # the pages that are about to go count towards the peak
            _purge_mimalloc()
        resident, mark = _resident_and_mark()
        self.seen = max(self.seen, resident, mark if mark > self.stale_mark else 0)
        return resident, self.seen

    def reset(self) -> None:
        if _HAS_MIMALLOC:
            _purge_mimalloc()
        if not _clear_mark():
            self.stale_mark = _resident_and_mark()[1]
            if self.sampler is None:
                self.sampler = Thread(target=self._sample, name="opdeck-peak", daemon=True)
                self.sampler.start()
        self.seen = 0

    def _sample(self) -> None:
        while True:
            self.read(purge=False)
            time.sleep(_SAMPLE_SECONDS)


_peak = _Peak()
resident_and_peak, reset_peak = _peak.read, _peak.reset

if hasattr(os, "register_at_fork"):  # a child has a peak of its own, and no sampler
    os.register_at_fork(after_in_child=lambda: _Peak.__init__(_peak))


def release_free_memory() -> None:
    """Hand back what the allocators hold in reserve. Only mimalloc and glibc need to be asked."""
    if _HAS_MIMALLOC:
        _purge_mimalloc()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _purge_mimalloc() -> None:
    """torch exports no call for this, but mimalloc does it before it refuses a request."""
    with contextlib.suppress(RuntimeError):
        torch.UntypedStorage(_TOO_MANY_BYTES, device="cpu")


def _clear_mark() -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open(PROC / "clear_refs", "wb", buffering=0) as control:
            control.write(b"5")
            return True
    return False


def _resident_and_mark() -> tuple[int, int]:
    if sys.platform == "linux":
        try:
            lines = (PROC / "status").read_bytes().splitlines()
            status = dict(line.split(b":", 1) for line in lines)
            return int(status[b"VmRSS"].split()[0]) * 1024, int(status[b"VmHWM"].split()[0]) * 1024
        except (OSError, KeyError):
            pass
    import psutil  # slow to import

    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return info.rss, info.peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return info.rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
