"""Keeps Python's garbage collector out of traces and captures."""

import gc
import threading


class _Pause:
    """The collector has one switch for all threads, so the last one to leave turns it on again."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer or a signal's handler may trace a pass
        self._users, self._was_collecting = 0, False

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._was_collecting = gc.isenabled()
                gc.disable()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._was_collecting:
                gc.enable()


collecting_no_garbage = _Pause()
