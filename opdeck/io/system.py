"""The module of system calls for this operating system."""

import sys

if sys.platform == "win32":
    from . import _windows as calls
else:
    from . import _posix as calls

__all__ = ["calls"]
