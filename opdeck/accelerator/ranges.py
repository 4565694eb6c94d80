"""Push-and-pop ranges for torch.profiler, which itself offers only a context manager."""

import threading

from torch.autograd.profiler import record_function

from opdeck._utils.torch_internals import is_profiling


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.stack: list[record_function | None] = []


_open = _OpenRanges()


def push(name: str) -> None:
    # A range costs some 20 µs even where no profiler takes it.
    _open.stack.append(record_function(name).__enter__() if is_profiling() else None)


def pop() -> None:
    if not _open.stack:
        raise RuntimeError("range_pop() without a range_push() on this thread")
    if span := _open.stack.pop():
        span.__exit__(None, None, None)
