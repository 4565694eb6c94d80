"""Replacements for torch's smallest operators, which cost more to call than to run."""

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import check_dtype, check_shape, require

from . import reference
from .reference import Function

MOST_DIMS = 8
NUMBER_TYPES = (*FLOAT_TYPES, torch.int64, torch.int32, torch.bool)


def _check_elementwise(out: Tensor, x: Tensor, y: Tensor, function: int) -> None:
    require(0 <= function < len(Function), "there is no function ", function)
    require(out.dim() <= MOST_DIMS, "out may have at most 8 dimensions")
    check_shape(x, out.shape, "x")
    check_shape(y, out.shape, "y")
    if function == Function.COPY:
        check_dtype(y, x.dtype, "y")
        if x.dtype == out.dtype:
            return
    for name, tensor in (("out", out), ("x", x), ("y", y)):
        kinds = " must be float32, bfloat16, float16, int64, int32 or bool, not "
        require(tensor.dtype in (*NUMBER_TYPES, torch.float64), name, kinds, tensor.dtype)
    floats = x.is_floating_point() or y.is_floating_point()
    is_taken = Function(function).takes(floats=floats)
    require(is_taken, "function ", function, " does not take x and y of these dtypes")
    is_held = not floats or out.is_floating_point() or out.dtype is torch.bool
    require(is_held, "out must be a float or a bool, since an input is a float")


def _check_choose(out: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> None:
    require(out.dim() <= MOST_DIMS, "out may have at most 8 dimensions")
    for name, tensor in (("condition", condition), ("x", x), ("y", y)):
        check_dtype(tensor, torch.bool if name == "condition" else out.dtype, name)
        check_shape(tensor, out.shape, name)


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
choose_ = Operator(
    "choose_(Tensor(a!) out, Tensor condition, Tensor x, Tensor y) -> ()",
    outputs=_check_choose,
    reference=reference.choose_,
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
    operators = (elementwise_, choose_, place_)
