"""The patches for fused blocks and graphs."""

from opdeck._utils.patching import Patch

PATCHES: list[Patch] = []
