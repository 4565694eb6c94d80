"""An op that an outside package adds to opdeck."""

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator, Sample
from opdeck.op_builder.checks import Output, check_dtype, check_floats, check_shape
from opdeck.op_builder.sharding import along_rows

__all__ = ["ScaledAddBuilder", "scaled_add"]


def _outputs(x, y, alpha):
    check_floats(x, "x")
    check_dtype(y, x.dtype, "y")
    check_shape(y, x.shape, "y")
    return Output(x.shape, x.dtype)


def _reference(x, y, alpha):
    wide = torch.promote_types(x.dtype, torch.float32)
    return (x.to(wide) + alpha * y.to(wide)).to(x.dtype)


def _backward(call, grad):
    return {"x": grad, "y": grad * call.alpha}


def _samples(generator, quick):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for size in (83,) if quick else (0, 1, 83, 100_003):
            x, y = torch.randn(2, size, generator=generator).to(dtype)
            yield Sample("scaled_add", (x.clone(), y.clone(), 0.3), f"{size} {dtype}")
            yield Sample("scaled_add", (x[1:], y[1:], -2.0), f"{size} {dtype}, not aligned")
    x, y = torch.randn(2, 5, 7, generator=generator)
    yield Sample("scaled_add", (x.T, y.T, 1.5), "transposed")


_scaled_add = Operator(
    "scaled_add(Tensor x, Tensor y, float alpha) -> Tensor",
    outputs=_outputs,
    reference=_reference,
    backward=_backward,
    saves=(),
    sharding=along_rows("x", "y"),
    samples=_samples,
)


class ScaledAddBuilder(OpBuilder):
    NAME = "scaled_add"
    namespace = "opdeck_example"
    operators = (_scaled_add,)
    sources = ("kernel.cpp", "kernel.cu")


def scaled_add(x: Tensor, y: Tensor, alpha: float = 1.0) -> Tensor:
    """`x + alpha * y`, for two tensors of one shape and dtype."""
    return _scaled_add(x, y, alpha)
