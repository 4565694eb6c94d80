"""Named thread locks that a forked child does not inherit in a held state."""

import os
import threading
from collections.abc import Hashable

_locks: "dict[Hashable, threading.RLock]" = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


def lock_for(name: Hashable) -> "threading.RLock":
    return _locks.setdefault(name, threading.RLock())
