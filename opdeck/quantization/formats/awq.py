"""AWQ checkpoints, as AutoAWQ and GPTQModel write them.

A weight is `(code - zero) * scale`. Each int32 word holds the 4-bit codes of eight outputs, in an
interleaved order::

    qweight  int32 [inputs, outputs / 8]
    qzeros   int32 [groups, outputs / 8]
    scales   float [groups, outputs]
"""

from torch import Tensor

from opdeck.ops.linear.packings.layout import Layout
from opdeck.quantization.weight import QuantizedWeight

from .codes import from_zero_points, require_matrices, unpack_words
from .format import Parts, Settings
from .settings import check_shared, packings_of, schemes_of

METHOD = "awq"
PARTS = ("qweight", "qzeros", "scales")
_FIELD_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


def check(settings: Settings) -> None:
    packing = min(packings_of(settings) - {"gemm"}, default="gemm")
    for scheme in schemes_of(settings):
        if (packing, scheme.bits) != ("gemm", 4):
            raise ValueError(
                f"opdeck reads 4-bit AWQ packed for gemm, not {scheme.bits}-bit {packing}"
            )
    check_shared(settings, "AWQ's")


def read(parts: Parts, settings: Settings) -> QuantizedWeight:
    require_matrices(parts, *PARTS)
    scale = parts["scales"].T
    codes, zero = _unpack(parts["qweight"], len(scale)), _unpack(parts["qzeros"], len(scale))
    (rows, width), groups = codes.shape, scale.shape[1]
    for scheme in schemes_of(settings):
        if size := scheme.size_of(groups, width):
            return from_zero_points(codes, scale, zero, Layout(rows, width, 4, size))
    raise ValueError(f"its {groups} groups of {width} columns do not fit the setting group_size")


def _unpack(words: Tensor, outputs: int) -> Tensor:
    """The 4-bit values, with a row for each output."""
    fields = unpack_words(words, 4, outputs).unflatten(1, (-1, 8))
    return fields[..., _FIELD_OF_ROW].flatten(1).T
