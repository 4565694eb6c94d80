"""Stands for a release of a library that lacks a method which opdeck patches."""

import contextlib
import inspect
from unittest import mock

import pytest

from opdeck._utils import patching


@contextlib.contextmanager
def moved(owner, name):
    """`owner` is a class, or the module of one that is patched."""
    target = f":{name}." if inspect.ismodule(owner) else f":{owner.__name__}.{name}"
    installed = {patch for patch in patching._installed if target not in patch.target}
    with (
        pytest.MonkeyPatch.context() as changes,
        mock.patch.multiple(patching, _installed=installed, _failures={}),
    ):
        changes.delattr(owner, name)
        yield
