"""Runs a check without the calling thread's torch state."""

import threading
from collections.abc import Callable


def run_in_new_thread(check: Callable[[], object]) -> None:
    """Waits for `check`, which must catch its own errors.

    A new thread has none of the caller's autocast, dispatch modes, inference mode, default device
    or hooks on saved tensors.
    """
    thread = threading.Thread(target=check, name="opdeck-check")
    thread.start()
    thread.join()
