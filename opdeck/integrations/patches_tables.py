"""The patches for embedding tables."""

from opdeck._utils.patching import Patch

PATCHES: list[Patch] = []
