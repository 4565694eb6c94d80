"""Runs unmodified DeepSpeed on opdeck's accelerator and kernels."""

from ._files import aio_handle as aio_handle
from ._install import UnsupportedVersionError, install
from ._install import serve_unknown_backend as serve_unknown_backend

__all__ = ["UnsupportedVersionError", "install"]
