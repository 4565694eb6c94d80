"""The precisions among which int4 chooses for a matrix, from the smallest up."""

import math
from typing import NamedTuple

from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import BLOCK, TILE
from opdeck.ops.linear.packings.schemes import SCHEMES, UNIT_COLUMNS, Scheme
from opdeck.quantization.algorithms.compact_fitting import INT8_MULTIPLES
from opdeck.quantization.algorithms.fitting import choose_layout


class Precision(NamedTuple):
    """The arguments of `fit`."""

    bits: int
    group_size: int
    scheme: Scheme | None = None  # None is the device's own packing
    multiples: range = INT8_MULTIPLES

    def bytes_of(self, rows: int, width: int) -> int:
        layout = choose_layout(rows, width, self.bits, self.group_size, self.scheme)
        shape = layout.shape if self.scheme is None else compact.shape_of(layout, self.scheme)
        return math.prod(shape)

    @property
    def element_size(self) -> float:
        return self.bytes_of(TILE, UNIT_COLUMNS) / (TILE * UNIT_COLUMNS)


class Choice(NamedTuple):
    precision: Precision
    noise: float  # error variance over weight variance, for normal weights
    bytes: int  # of one matrix


_SIGNED_NOISE = {4: 7.1e-3, 5: 1.7e-3, 6: 4.2e-4, 8: 3e-5}

Q8_0 = Precision(8, BLOCK, SCHEMES["signed, float16"])
# GGUF's types, with their noise and their bits a weight in a file. Q4_K is missing, since a mix of
# IQ4_XS and Q5_K has less noise in the same bytes.
_FOR_WHOLE_UNITS = (
    (Precision(4, BLOCK, SCHEMES["iq4, multiples"], range(-32, 32)), 5.8e-3, 4.25),  # IQ4_XS
    (Precision(5, BLOCK, SCHEMES["offsets, multiples"], range(64)), 1.3e-3, 5.5),  # Q5_K
    (Precision(6, BLOCK // 2, SCHEMES["signed, multiples"]), 3e-4, 6.5625),  # Q6_K
    (Q8_0, _SIGNED_NOISE[8], 8.5),
)
_FOR_OTHER_WIDTHS = (
    (Precision(4, BLOCK, SCHEMES["iq4, float16"]), 5.8e-3, 4.5),  # IQ4_NL
    (Precision(5, BLOCK, SCHEMES["signed, float16"]), _SIGNED_NOISE[5], 5.5),  # Q5_0
    (Q8_0, _SIGNED_NOISE[8], 8.5),
)


def own_choices(rows: int, width: int, *, keeps_whole_rows: bool) -> list[Choice]:
    """The choices for opdeck's own folders. All are signed, which other loaders can read.

    Scales share a unit only if tensor parallelism `keeps_whole_rows`. A shard that ended inside a
    unit's columns would be rounded differently from the whole matrix.
    """
    scheme = SCHEMES["signed, multiples" if keeps_whole_rows else "signed, float16"]
    precisions = (Precision(bits, BLOCK, scheme) for bits in _SIGNED_NOISE)
    return [
        Choice(each, _SIGNED_NOISE[each.bits], each.bytes_of(rows, width)) for each in precisions
    ]


def gguf_choices(rows: int, width: int) -> list[Choice]:
    kinds = _FOR_OTHER_WIDTHS if width % UNIT_COLUMNS else _FOR_WHOLE_UNITS
    return [Choice(each, noise, int(rows * width * bits / 8)) for each, noise, bits in kinds]


def q4_k_m_bits(width: int, *, is_favoured: bool) -> float:
    """A weight's bits in llama.cpp's Q4_K_M: Q6_K or Q4_K, and for other widths Q8_0 or Q5_0."""
    if width % UNIT_COLUMNS:
        return 8.5 if is_favoured else 5.5
    return 6.5625 if is_favoured else 4.5
