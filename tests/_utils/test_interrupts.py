"""An exception from a signal handler is told from the interrupted code's own."""

import signal
from functools import partial

import pytest

from opdeck._utils.errors import is_interruption


def named(number, frame):
    raise RuntimeError("stop")


def starred(*arguments):
    raise ValueError("stop")


def with_a_reason(reason, number, frame):
    raise OSError(reason)


def deleting(number, frame):
    del number, frame
    raise RuntimeError("stop")


@pytest.mark.parametrize("handler", [named, starred, partial(with_a_reason, "stop"), deleting])
def test_a_handlers_error(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(Exception, match="stop") as caught:
            signal.raise_signal(signal.SIGUSR1)
        assert is_interruption(caught.value)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_the_same_error_from_an_ordinary_call():
    with pytest.raises(RuntimeError) as caught:
        named(0, None)
    assert not is_interruption(caught.value)
