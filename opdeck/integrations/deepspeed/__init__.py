"""Runs unmodified DeepSpeed on opdeck's accelerator and kernels."""

from .installation import UnsupportedVersionError, install

__all__ = ["UnsupportedVersionError", "install"]
