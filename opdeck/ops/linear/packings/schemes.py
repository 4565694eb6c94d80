"""How a compact weight's codes and scales stand for its values.

A value is `level * scale + offset`. A scheme says which level a code has, and how a group's scale
is stored. The kernels take it as two numbers, beside the layout's bits and group size.
"""

import enum
from typing import NamedTuple

UNIT_COLUMNS = 256


class Levels(enum.IntEnum):
    SIGNED = 0  # the code less half its range, with no offset
    OFFSETS = 1  # the code, with an offset that is stored as the scale is
    ZERO_POINTS = 2  # the code, with the offset `-zero * scale`; `zero` takes a byte
    IQ4 = 3  # a table's entry, with no offset
    FP4 = 4


class Scales(enum.IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    POWERS = 2  # 2 ** (byte - 128)
    MULTIPLES = 3  # an int8 times an fp16 unit, which the groups of `UNIT_COLUMNS` columns share


# The levels of GGUF's IQ4 types, and twice those of the 4-bit float E2M1.
TABLES = {
    Levels.IQ4: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    Levels.FP4: (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}
_SCALE_BYTES = {Scales.FLOAT32: 4, Scales.FLOAT16: 2, Scales.POWERS: 1, Scales.MULTIPLES: 1}


class Scheme(NamedTuple):
    levels: Levels
    scales: Scales

    @property
    def packing(self) -> str:
        """The name that `QuantizedWeight.packing` gives, such as "offsets, multiples"."""
        return ", ".join(part.name.lower().replace("_", " ") for part in self)

    @property
    def has_offset(self) -> bool:
        return self.levels in (Levels.OFFSETS, Levels.ZERO_POINTS)

    @property
    def scale_bytes(self) -> int:
        return _SCALE_BYTES[self.scales]

    @property
    def offset_bytes(self) -> int:
        return self.scale_bytes if self.levels is Levels.OFFSETS else int(self.has_offset)

    @property
    def units(self) -> int:
        """How many each `UNIT_COLUMNS` columns have: the scales', and then any offsets'."""
        if self.scales is not Scales.MULTIPLES:
            return 0
        return 2 if self.levels is Levels.OFFSETS else 1


_EVERY = (Scheme(levels, scales) for levels in Levels for scales in Scales)
# By the name of their packing. An offset has a sign, which a power lacks.
SCHEMES = {each.packing: each for each in _EVERY if each != (Levels.OFFSETS, Scales.POWERS)}
NUMBERED = {(int(each.levels), int(each.scales)): each for each in SCHEMES.values()}
