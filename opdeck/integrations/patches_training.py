"""The patches for training on several ranks."""

from opdeck._utils.patching import Patch

PATCHES: list[Patch] = []
