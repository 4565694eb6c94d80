"""Runs unmodified DeepSpeed on opdeck's accelerator and kernels."""

from opdeck._utils.pickles import pin_module

from .installation import UnsupportedVersionError, install

__all__ = ["UnsupportedVersionError", "install"]

pin_module(__name__)
