"""The public functions, and the formats that they know."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opdeck.op_builder.checks import check_rows, require

from .operators import decode_floats, encode_floats

# Exponent bits, mantissa bits, and the largest value.
_ELEMENTS = {
    "fp8_e4m3": (4, 3, 448.0),
    "fp8_e5m2": (5, 2, 57344.0),
    "fp6_e3m2": (3, 2, 28.0),
    "fp6_e2m3": (2, 3, 7.5),
    "fp4_e2m1": (2, 1, 6.0),
}
FORMATS = {
    **_ELEMENTS,
    **{f"mx{name}": element for name, element in _ELEMENTS.items()},
    "mxint8": (0, 6, 127 / 64),
}
_MX_BLOCK = 32


@dataclass(frozen=True, eq=False)
class FloatQuantizedTensor:
    """The result of `quantize_float`. A value is its code's value times its group's scale.

    Attributes:
        data: The packed codes, as uint8 `[..., width * bits / 8]`, with the first code in the low
            bits. The 8-bit float codes are those of torch's own casts.
        scale: `[..., groups]`. It is fp32, or for an MX format uint8 that means `2**(scale - 127)`.
        dtype: The original tensor's dtype.
    """

    data: Tensor
    scale: Tensor
    format: str
    group_size: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    def to(self, device: torch.device | str) -> "FloatQuantizedTensor":
        return replace(self, data=self.data.to(device), scale=self.scale.to(device))


def quantize_float(
    x: Tensor, format: str = "fp8_e4m3", group_size: int | None = None, *, stochastic: bool = False
) -> FloatQuantizedTensor:
    """Quantizes a tensor to fp8, fp6, fp4 or an MX format, in groups along its last dimension.

    A NaN or an infinity makes its own group NaN.

    Args:
        x: A float tensor with at least one dimension.
        format: "fp8_e4m3", "fp8_e5m2", "fp6_e3m2", "fp6_e2m3" or "fp4_e2m1", whose scale is a
            group's `absmax` over the format's largest value. Or one of those with "mx" in front, or
            "mxint8", whose scale is a power of two, as in the OCP's MX specification.
        group_size: It must divide the row, and its codes must fill whole bytes. The default is the
            whole row, or 32 for an MX format.
        stochastic: Round up or down at random, without bias. It follows `torch.manual_seed`.
    """
    element, is_mx = _element(format), format.startswith("mx")
    check_rows(x, "x")
    if group_size is None:
        group_size = _MX_BLOCK if is_mx else x.shape[-1] or 8
    noise = torch.rand(x.shape, dtype=torch.float32, device=x.device) if stochastic else None
    data, scale = encode_floats(x.detach(), noise, group_size, *element, is_mx)
    return FloatQuantizedTensor(data, scale, format, group_size, x.dtype)


def dequantize_float(q: FloatQuantizedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the float values of `q`, in `dtype` or else in the original tensor's dtype."""
    is_quantized = isinstance(q, FloatQuantizedTensor)
    require(is_quantized, "dequantize_float takes a FloatQuantizedTensor, not ", type(q).__name__)
    return decode_floats(q.data, q.scale, q.group_size, *_element(q.format), dtype or q.dtype)


def _element(format: str) -> tuple[int, int, float]:
    require(format in FORMATS, "format must be one of ", ", ".join(FORMATS), ", not ", repr(format))
    return FORMATS[format]
