"""Stands for a release of a library that lacks a method which opdeck patches."""

import contextlib
from unittest import mock

import pytest

from opdeck._utils import patching


@contextlib.contextmanager
def moved(owner, name):
    target = f":{owner.__name__}.{name}"
    installed = {patch for patch in patching._installed if not patch.target.endswith(target)}
    with (
        pytest.MonkeyPatch.context() as changes,
        mock.patch.multiple(patching, _installed=installed, _failures={}),
    ):
        changes.delattr(owner, name)
        yield
