"""The patches for other objects."""

from opdeck._utils.patching import Patch

PATCHES: list[Patch] = []
