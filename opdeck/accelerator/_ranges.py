"""Push-and-pop ranges for torch.profiler, which itself offers only a context manager."""

import threading

from torch.autograd.profiler import record_function


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.stack: list[record_function] = []


_open = _OpenRanges()


def push(name: str) -> None:
    span = record_function(name)
    span.__enter__()
    _open.stack.append(span)


def pop() -> None:
    if not _open.stack:
        raise RuntimeError("range_pop() without a range_push() on this thread")
    _open.stack.pop().__exit__(None, None, None)
