"""Adapters that put other frameworks on opdeck. Importing one does not import its framework."""

from . import deepspeed

__all__ = ["deepspeed"]
