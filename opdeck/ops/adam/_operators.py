"""One Adam step for lists of tensors on one device. reference.py states the contract."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.checks import check_dtype, check_floats, check_shape, require

from . import reference
from ._on_lists import OnLists
from .reference import Options

LISTS = ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "compensations", "steps")
_OPTIONS = (
    "Tensor? lr_scale, Tensor? grad_scale, Tensor? found_inf,"
    " float lr, float beta1, float beta2, float eps, float weight_decay,"
    " bool decoupled, bool maximize, bool bias_correction, bool unscale_grads"
)


def _check_lists(*args: Any) -> None:
    lists = dict(zip(LISTS, args, strict=False))
    _check({n: ts for n, ts in lists.items() if ts or n not in LISTS[4:6]}, Options(*args[7:]))


def _check_packed(params: Any, grads: Any, moments: Tensor, steps: Tensor, *rest: Any) -> None:
    _check({"params": params, "grads": grads}, Options(*rest))
    check_floats(moments, "moments")
    check_dtype(steps, torch.float32, "steps")
    check_shape(steps, (len(params),), "steps")
    for param in params if moments.dtype is not torch.float32 else ():
        check_dtype(moments, param.dtype, "moments")
    rows = 3 if moments.shape[:1] == (3,) else 2
    check_shape(moments, (rows, sum(param.numel() for param in params)), "moments")
    require(
        moments.is_contiguous() and steps.is_contiguous(), "moments and steps must be contiguous"
    )


def _check(lists: dict[str, Sequence[Tensor]], options: Options) -> None:
    params, writes_grads = lists["params"], options.unscale_grads and options.grad_scale is not None
    for name in ("lr_scale", "grad_scale", "found_inf"):
        _check_one_value(getattr(options, name), name)
    count = len(params)
    for name, tensors in lists.items():
        require(len(tensors) == count, name, " has ", len(tensors), " tensors, not ", count)
    for i, param in enumerate(params):
        for name, tensors in lists.items():
            tensor, label = tensors[i], f"{name}[{i}]"
            if name == "steps":
                _check_one_value(tensor, label)
                continue
            check_floats(tensor, label)
            if name not in ("params", "grads"):
                wide = name != "compensations" and lists["exp_avgs"][i].dtype is torch.float32
                check_dtype(tensor, torch.float32 if wide else param.dtype, label)
            check_shape(tensor, param.shape, label)
            if (name != "grads" or writes_grads) and not tensor.is_contiguous():
                pairs = zip(tensor.shape, tensor.stride(), strict=True)
                expanded = any(size > 1 and stride == 0 for size, stride in pairs)
                require(not expanded, label, " is expanded, so it cannot be written in place")


def _check_one_value(tensor: Tensor | None, name: str) -> None:
    if tensor is not None:
        check_dtype(None if tensor.dtype is torch.float64 else tensor, torch.float32, name)
        require(tensor.numel() == 1, name, " must hold one value, not ", tensor.numel())


adam_ = OnLists(
    "adam_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] exp_avgs,"
    " Tensor(d!)[] exp_avg_sqs, Tensor(e!)[] max_exp_avg_sqs, Tensor(f!)[] compensations,"
    f" Tensor(g!)[] steps, {_OPTIONS}) -> ()",
    outputs=_check_lists,
    reference=reference.adam_,
)
# All the state as two tensors: on a CPU, handing a small one over costs as much as updating it.
packed_adam_ = Operator(
    "packed_adam_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!) moments,"
    f" Tensor(d!) steps, {_OPTIONS}) -> ()",
    outputs=_check_packed,
    reference=reference.packed_adam_,
    host_only=True,
)


class AdamBuilder(OpBuilder):
    NAME = "adam"
    sources = ("kernel.cpp",)
    operators = (adam_, packed_adam_)
