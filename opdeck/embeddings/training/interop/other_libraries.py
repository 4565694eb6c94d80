"""Starts what trainable tables need of other libraries, when the first such tables are made."""

import threading
from collections.abc import Callable

from .compiled_autograd import watch_compiled_autograd
from .deepspeed import watch_deepspeed
from .distributed_state import watch_distributed_state
from .loss_scaling import watch_loss_scalers
from .other_optimizers import watch_optimizers
from .passes_with_inputs import watch_passes_with_inputs
from .replicas import watch_ddp

_FOR_ALL = (watch_distributed_state,)
_FOR_STEPPING = (
    watch_passes_with_inputs,
    watch_compiled_autograd,
    watch_loss_scalers,
    watch_optimizers,
    watch_ddp,
    watch_deepspeed,
)
_started: set[Callable[[], None]] = set()
_lock = threading.Lock()


def watch_other_libraries(*, tables_step: bool) -> None:
    """Each starts once. One that fails is tried again, so no tables are made without it."""
    with _lock:
        for watch in _FOR_ALL + _FOR_STEPPING if tables_step else _FOR_ALL:
            if watch not in _started:
                watch()
                _started.add(watch)
