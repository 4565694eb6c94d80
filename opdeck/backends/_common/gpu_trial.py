"""Finds out whether a GPU that is counted can be used, and leaves its driver unstarted.

A process that has started the driver can no longer fork children that use the device.
"""

import os
import signal
import sys
from collections.abc import Callable
from types import ModuleType

from opdeck.accelerator.errors import UnusableDeviceError, describe

_SECONDS = 30
_passed: set[ModuleType] = set()


def try_device(module: ModuleType, check: Callable[[], None]) -> None:
    """Raises if `check` does, which starts the driver of `torch.<device>`."""
    if module.is_initialized() or not (module in _passed or _passes_in_a_child(check)):
        # A child also fails where this process has started the driver, so its no is not final.
        try:
            check()
        except RuntimeError as error:
            raise UnusableDeviceError(describe(error)) from error
    _passed.add(module)


def _passes_in_a_child(check: Callable[[], None]) -> bool:
    if sys.platform == "win32":
        return False
    try:
        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
    except (AttributeError, OSError):  # no fork, or no room for a process
        return False
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS)
        check()
        os._exit(0)
    finally:
        os._exit(1)
