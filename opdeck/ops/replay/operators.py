"""The operators that stand in for torch's smallest ones, which cost more to call than to run."""

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import check_dtype, check_floats, check_shape, require

from . import reference

MOST_DIMS = 8


def _check_elementwise(out: Tensor, x: Tensor, y: Tensor, function: int) -> None:
    require(reference.COPY <= function <= reference.AT_LEAST, "there is no function ", function)
    require(out.dim() <= MOST_DIMS, "out may have at most 8 dimensions")
    check_shape(x, out.shape, "x")
    check_shape(y, out.shape, "y")
    check_dtype(y, x.dtype, "y")
    if function != reference.COPY or x.dtype != out.dtype:
        check_floats(out, "out")
        check_floats(x, "x")
        check_dtype(x, x.dtype if function == reference.COPY else out.dtype, "x")


def _check_place(out: Tensor, dim: int, index: Tensor, x: Tensor) -> None:
    require(out.dim() <= MOST_DIMS, "out may have at most 8 dimensions")
    require(0 <= dim < out.dim(), "out has no dimension ", dim)
    check_dtype(index, torch.int64, "the index")
    check_shape(index, (1,), "the index")
    check_dtype(x, out.dtype, "x")
    check_shape(x, (*out.shape[:dim], 1, *out.shape[dim + 1 :]), "x")


elementwise_ = Operator(
    "elementwise_(Tensor(a!) out, Tensor x, Tensor y, int function) -> ()",
    outputs=_check_elementwise,
    reference=reference.elementwise_,
    host_only=True,
    replayable=True,
)
place_ = Operator(
    "place_(Tensor(a!) out, int dim, Tensor index, Tensor x) -> ()",
    outputs=_check_place,
    reference=reference.place_,
    host_only=True,
    replayable=True,
)


class ReplayBuilder(OpBuilder):
    """Its `kernel().library` also exports the executor, as the C functions in cpu/kernel.cpp."""

    NAME = "replay"
    sources = ("cpu/kernel.cpp",)
    operators = (elementwise_, place_)
