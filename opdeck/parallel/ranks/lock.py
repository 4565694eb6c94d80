"""Lets one thread at a time use a process group, in the same order on every rank."""

import threading

# How long a rank waits for one of its threads to make the call that rank 0 is running.
GRACE_SECONDS = 5.0


class CallLock:
    """A lock whose waiters are identified by the digests of their calls.

    A call has the same digest on every rank, so a rank can admit the call that rank 0 has admitted.
    """

    def __init__(self) -> None:
        self.holder: int | None = None
        self.method = ""  # the innermost "forward" or "generate" that the holder is running
        self._changed = threading.Condition()
        self._waiting: list[int | None] = []
        self._next_digest: int | None = None

    def acquire(self, digest: int | None) -> None:
        with self._changed:
            self._waiting.append(digest)
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._is_free_for(digest))
            finally:
                self._waiting.remove(digest)
                if self._next_digest == digest:
                    self._next_digest = None
            self.holder = threading.get_ident()

    def release(self) -> None:
        with self._changed:
            if self.holder == threading.get_ident():
                self.holder = None
                self._changed.notify_all()

    def yield_to(self, other: int, own: int) -> bool:
        """Lets the call with the `other` digest run first, and then takes the lock again.

        Returns False, still holding the lock, if no thread makes that call in time.
        """
        grace = GRACE_SECONDS if threading.active_count() > 1 else 0
        with self._changed:
            if not self._changed.wait_for(lambda: other in self._waiting, grace):
                return False
            self._next_digest = other
            self.release()
            self.acquire(own)
        return True

    def _is_free_for(self, digest: int | None) -> bool:
        return self.holder is None and self._next_digest in (None, digest)
