"""Runs unmodified DeepSpeed on opdeck's accelerator and kernels."""

from ._install import UnsupportedVersionError, install

__all__ = ["UnsupportedVersionError", "install"]
