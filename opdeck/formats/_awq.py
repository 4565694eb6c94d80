"""AWQ checkpoints, as AutoAWQ and GPTQModel write them. Codes are packed along the outputs."""

from typing import Any

from torch import Tensor

from opdeck.nn import QuantizedWeight
from opdeck.ops.linear import Layout

from ._codes import from_zero_points, require_parts, unpack_words

METHOD = "awq"
PARTS = ("qweight", "qzeros", "scales")
_FIELD_OF_ROW = [0, 4, 1, 5, 2, 6, 3, 7]


def check(settings: dict[str, Any]) -> None:
    packing = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if (packing, settings.get("bits", 4)) != ("gemm", 4):
        raise ValueError(
            f"opdeck reads 4-bit AWQ packed for gemm, not {settings.get('bits')}-bit {packing}"
        )


def read(parts: dict[str, Tensor], settings: dict[str, Any]) -> QuantizedWeight:
    require_parts(parts, *PARTS)
    scale = parts["scales"].T
    codes, zero = (
        unpack_words(parts[name], 4, len(scale))
        .unflatten(1, (-1, 8))[..., _FIELD_OF_ROW]
        .flatten(1)
        .T
        for name in PARTS[:2]
    )
    rows, width = codes.shape
    return from_zero_points(codes, scale, zero, Layout(rows, width, 4, width // scale.shape[1]))
