"""Whether this thread is recording a graph. Backends ask without importing the recorder."""

import threading


class _Capture(threading.local):
    under_way = False


this_thread = _Capture()


def is_capturing() -> bool:
    return this_thread.under_way
