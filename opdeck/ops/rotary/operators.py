"""The rotary embedding's operators and their checks."""

from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape, require

from . import reference


def _by_head(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int, kv_heads: int) -> list[Output]:
    for name, tensor in (("qkv", qkv), ("cos", cos), ("sin", sin)):
        check_floats(tensor, name)
    shapes = (qkv.shape, " and ", cos.shape)
    require(qkv.dim() == cos.dim() == 3, "qkv and cos must have three dimensions, not ", *shapes)
    (batch, tokens, _), size = qkv.shape, cos.shape[2]
    require(size % 2 == 0, "cos must end in an even size, not ", size)
    counted = 0 < heads < 2**20 and 0 < kv_heads < 2**20
    require(counted, "heads and kv_heads must be from 1 to 2^20, not ", heads, " and ", kv_heads)
    check_shape(cos, (1 if cos.shape[0] == 1 else batch, tokens, size), "cos")
    check_shape(sin, cos.shape, "sin")
    check_shape(qkv, (batch, tokens, (heads + 2 * kv_heads) * size), "qkv")
    return [Output((batch, n, tokens, size), qkv.dtype) for n in (heads, kv_heads, kv_heads)]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Output:
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        check_floats(tensor, name)
    shapes = (x.shape, " and ", cos.shape)
    require(x.dim() == cos.dim() == 4, "x and cos must have four dimensions, not ", *shapes)
    require(x.shape[3] % 2 == 0, "x must end in an even size, not ", x.shape[3])
    leading = [1 if cos.shape[dim] == 1 else x.shape[dim] for dim in range(3)]
    check_shape(cos, (*leading, x.shape[3]), "cos")
    check_shape(sin, cos.shape, "sin")
    return Output(x.shape, x.dtype)


def _in_pairs(x: Tensor, cos: Tensor, sin: Tensor, width: int, *_: bool) -> Output:
    check_floats(x, "x")
    check_dtype(cos, x.dtype, "cos")
    check_dtype(sin, x.dtype, "sin")
    shapes = (x.shape, " and ", cos.shape)
    require(x.dim() == cos.dim() == 4, "x and cos must have four dimensions, not ", *shapes)
    fits = 0 < width <= x.shape[3] and width % 2 == 0
    require(fits, "width must be even, and from 2 to ", x.shape[3], ", not ", width)
    check_shape(cos, (*x.shape[:3], width // 2 if cos.shape[3] == width // 2 else width), "cos")
    check_shape(sin, cos.shape, "sin")
    return Output(x.shape, x.dtype)


# Replaces a model's own RoPE arithmetic in a graph, and is bitwise equal to it: each product is
# rounded. It rotates the first `width` values of a head. A pair is two neighbours (interleaved), or
# one value of each half. `cos` and `sin` have an entry for each rotated value, or for each pair.
rotate_pairs = Operator(
    "rotate_pairs(Tensor x, Tensor cos, Tensor sin, int width, bool reads_neighbours,"
    " bool writes_neighbours) -> Tensor",
    outputs=_in_pairs,
    reference=reference.rotate_pairs,
    replayable=True,
)
# For heads that are already split. The tables broadcast over any of the first three dimensions.
rotate = Operator(
    "rotate(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    outputs=_rotated,
    reference=reference.rotate,
    replayable=True,
)
split_rotary = Operator(
    "split_rotary(Tensor qkv, Tensor cos, Tensor sin, int heads, int kv_heads)"
    " -> (Tensor, Tensor, Tensor)",
    outputs=_by_head,
    reference=reference.split_rotary,
    replayable=True,
)


class RotaryBuilder(OpBuilder):
    """Builds `split_rotary`, and the rotary embeddings that injected models use."""

    NAME = "rotary"
    sources = ("cpu/kernel.cpp",)
    operators = (split_rotary, rotate, rotate_pairs)
