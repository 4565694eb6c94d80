"""Errors that several packages raise, and those that no fallback may swallow."""

import contextlib
import signal
import traceback
from collections.abc import Iterator
from types import FrameType


class VerificationError(RuntimeError):
    """The injected model's output is too far from the original's."""


def is_interruption(error: BaseException) -> bool:
    """Whether a time limit or a signal handler raised it. No fallback may swallow such an error."""
    if isinstance(error, TimeoutError) or not isinstance(error, Exception):
        return True
    # By now a handler may have deleted its arguments, or put the former handler back.
    handlers = map(signal.getsignal, signal.valid_signals())
    installed = [getattr(handler, "__code__", None) for handler in handlers]
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_code in installed or is_signal_handler(frame) for frame in frames)


@contextlib.contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but an interruption goes through."""
    try:
        yield
    except kinds as error:
        if is_interruption(error):
            raise
        # Looking at the frames tied them to the error, in a cycle that keeps the callers' tensors.
        error.__traceback__ = None


def without_frames(error: Exception) -> Exception:
    """Turns the traceback into a note, so that a stored error keeps no tensors alive."""
    pending: list[BaseException | None] = [error]
    while pending:
        if (each := pending.pop()) is not None and each.__traceback__ is not None:
            where = "".join(traceback.format_tb(each.__traceback__))
            vars(each).setdefault("__notes__", []).append(where)  # as `add_note` of Python 3.11
            each.__traceback__ = None
            pending += each.__cause__, each.__context__
    return error


def is_signal_handler(frame: FrameType) -> bool:
    """Python calls a handler with the frame that it interrupts, which is also its caller."""
    if frame.f_back is None:
        return False
    for value in frame.f_locals.values():
        arguments = value if type(value) is tuple else (value,)
        if any(argument is frame.f_back for argument in arguments):
            return True
    return False
