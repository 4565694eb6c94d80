"""Keeps the layout of the source out of pickles."""

import inspect
import sys


def pin_module(package: str) -> None:
    """Makes pickles name the classes in a package's `__all__` by that package."""
    module = sys.modules[package]
    for name in module.__all__:
        if inspect.isclass(value := getattr(module, name)):
            value.__module__ = package
