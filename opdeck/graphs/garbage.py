"""Pauses Python's garbage collector, as traces and captures need."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Pauses:
    """The collector has one switch for all threads, so the last one to leave turns it on again."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer or a signal's handler may trace a pass
        self._under_way: set[object] = set()
        self._was_collecting = False

    def begin(self, pause: object) -> None:
        with self._lock:
            self._under_way.add(pause)
            if gc.isenabled():  # even within another pause, if the program has turned it on
                self._was_collecting = True
                gc.disable()

    def end(self, pause: object) -> None:
        """It need not have begun, so that an interruption may come anywhere in `begin`."""
        with self._lock:
            self._under_way.discard(pause)
            if self._was_collecting and not self._under_way:
                gc.enable()
                self._was_collecting = False

    def end_all(self) -> None:
        """For a forked child, which lacks the threads that would end them or release the lock."""
        self._lock, self._under_way = threading.RLock(), set()
        self.end(None)


_pauses = _Pauses()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pauses.end_all)


@contextmanager
def collecting_no_garbage() -> Iterator[None]:
    pause = object()
    try:
        _pauses.begin(pause)
        yield
    finally:
        _pauses.end(pause)
