"""torch.autocast("sim"), for the commonest operators of CUDA's two lists."""

from functools import partial
from typing import Any

import torch

from opdeck._utils import torch_internals as internals
from opdeck._utils.schemas import operator_named

_NAME = "AutocastPrivateUse1"
_IN_LOW_PRECISION = (
    *("linear", "matmul", "mm", "mv", "bmm", "addmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
)
_IN_FLOAT32 = (
    *("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "sum", "sum.dim_IntList"),
    *("exp", "log", "rsqrt", "pow.Tensor_Scalar"),
    *("mse_loss", "nll_loss", "binary_cross_entropy_with_logits"),
)


def register(aten: torch.library.Library, everything: torch.library.Library) -> None:
    everything.fallback(torch.library.fallthrough_kernel, _NAME)
    for name in (*_IN_LOW_PRECISION, *_IN_FLOAT32):
        operator = operator_named(f"aten::{name}")
        aten.impl(name, partial(_cast_and_run, operator, name in _IN_FLOAT32), _NAME)


def _cast_and_run(
    operator: internals.OpOverload, in_float32: bool, *args: Any, **kwargs: Any
) -> Any:
    dtype = torch.float32 if in_float32 else torch.get_autocast_dtype("sim")

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible and tensor.device.type == "sim" else tensor

    with internals.without_key(_NAME):
        args, kwargs = internals.tree_map_only(torch.Tensor, cast, (args, kwargs))
        return operator(*args, **kwargs)
