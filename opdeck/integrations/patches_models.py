"""The patches for transformers' models and files."""

from opdeck._utils.patching import Patch

PATCHES: list[Patch] = []
