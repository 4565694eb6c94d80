"""The patches for quantized weights."""

from opdeck._utils.patching import Patch

PATCHES: list[Patch] = []
