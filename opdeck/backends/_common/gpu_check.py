"""Checks that a GPU is usable, in a forked child, so that the driver stays unstarted here.

A process that has started the driver can no longer fork children that use the device. Without
`fork`, or if the child fails or takes too long, the check runs in this process.
"""

import os
import signal
import sys
from collections.abc import Callable
from types import ModuleType

from opdeck.accelerator.errors import UnusableDeviceError, describe

_SECONDS = 30
_passed: set[ModuleType] = set()


def check_gpu(module: ModuleType, check: Callable[[], None]) -> None:
    """Raises `UnusableDeviceError` if `check`, which starts the module's driver, fails."""
    if module.is_initialized() or not (module in _passed or _passes_in_a_child(check)):
        # A child also fails where this process has started the driver, so check here too.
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
