"""Releases the pages of a checkpoint that have been read.

transformers keeps its files mapped, so the whole float model would count as the process's memory.
"""

import ctypes
import os
import sys
from pathlib import Path

_MADV_PAGEOUT = 21  # unlike MADV_DONTNEED, it loses no write to a tensor that lies in the mapping
_STEP = 16 << 20


class MappedPages:
    def __init__(self, files: list[str]) -> None:
        self._files = {os.fsencode(Path(file).resolve()) for file in files}
        self._read = 0

    def count(self, size: int) -> None:
        self._read += size
        if self._read > _STEP:
            self._release()

    def _release(self) -> None:
        self._read, maps = 0, Path("/proc/self/maps")
        if sys.platform != "linux" or not maps.exists():
            return
        for line in maps.read_bytes().splitlines():
            if (fields := line.split(maxsplit=5))[-1] in self._files:
                start, end = (int(address, 16) for address in fields[0].split(b"-"))
                ctypes.CDLL(None).madvise(
                    ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_PAGEOUT
                )
