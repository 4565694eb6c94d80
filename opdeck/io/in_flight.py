"""The transfers in flight in this process, which hold descriptors and need its threads."""

import os
import threading
from collections import deque

from .system import calls

# Held while a transfer starts, and across a fork.
starting = threading.RLock()
_finished: deque[threading.Event] = deque()  # one for each transfer, oldest first


def admit(finished: threading.Event) -> None:
    """Count a new transfer, after waiting for older ones if they hold too many descriptors."""
    most = max(calls.most_descriptors() // 4, 1)  # each has up to two
    while _finished and (_finished[0].is_set() or len(_finished) >= most):
        _finished[0].wait()
        _finished.popleft()
    _finished.append(finished)


def _finish_before_fork() -> None:
    """No thread survives in the child, and direct I/O must not meet copy-on-write pages."""
    starting.acquire()
    for finished in _finished:
        finished.wait()


def _forget_in_child() -> None:
    global starting
    starting = threading.RLock()
    _finished.clear()


if hasattr(os, "register_at_fork"):
    # Its own fork hook takes a lock that starting a transfer needs, so it must run after ours.
    import concurrent.futures.thread  # noqa: F401

    os.register_at_fork(
        before=_finish_before_fork,
        after_in_parent=lambda: starting.release(),  # a child has a lock of its own
        after_in_child=_forget_in_child,
    )
