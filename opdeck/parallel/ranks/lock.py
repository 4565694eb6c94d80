"""Lets one thread of a process at a time use a group of ranks."""

import threading

# How long a rank waits for the thread whose call the first rank is serving.
GRACE_SECONDS = 5.0


class CallLock:
    """A call is known by its digest, which is the same on every rank."""

    def __init__(self) -> None:
        self.holder: int | None = None
        self.method = ""  # the innermost of the model's own methods that the holder is in
        self._changed = threading.Condition()
        self._waiting: list[int | None] = []
        self._promised: int | None = None

    def acquire(self, digest: int | None) -> None:
        with self._changed:
            self._waiting.append(digest)
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._is_free_for(digest))
            finally:
                self._waiting.remove(digest)
                if self._promised == digest:
                    self._promised = None
            self.holder = threading.get_ident()

    def release(self) -> None:
        with self._changed:
            if self.holder == threading.get_ident():
                self.holder = None
                self._changed.notify_all()

    def let_pass(self, other: int, own: int) -> bool:
        """Lets the thread with the `other` digest go first, if one comes, and then goes on."""
        grace = GRACE_SECONDS if threading.active_count() > 1 else 0
        with self._changed:
            if not self._changed.wait_for(lambda: other in self._waiting, grace):
                return False
            self._promised = other
            self.release()
            self.acquire(own)
        return True

    def _is_free_for(self, digest: int | None) -> bool:
        return self.holder is None and self._promised in (None, digest)
