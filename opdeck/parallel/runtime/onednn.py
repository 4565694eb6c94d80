"""Runs a rank's fp32 shards on oneDNN, on the processors where torch's default is slower.

torch sends fp32 products to MKL, which reaches about half of oneDNN's speed on AMD with AVX-512.
"""

import functools

import torch
from torch import Tensor, nn

from opdeck._utils.torch_internals import is_any_autocast_enabled, onednn_linear
from opdeck.parallel.shards.state import shard_specs_of
from opdeck.quantization.weight import QuantizedWeight

_MIN_WEIGHTS = 1 << 18  # a smaller product may not repay oneDNN's cost for each call


def is_faster_for(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or not shard_specs_of(module):
        return False
    is_large = module.in_features * module.out_features >= _MIN_WEIGHTS
    return is_large and not isinstance(module.weight, QuantizedWeight) and _is_faster_here()


def linear_forward(module: nn.Linear, input: Tensor) -> Tensor:
    """The module's `forward`, for a call without gradients."""
    weight = module.weight
    if (
        is_any_autocast_enabled()
        or type(input) is not Tensor
        or not (input.is_cpu and weight.is_cpu and input.dtype is weight.dtype is torch.float32)
        or input.dim() < 2
        or input.shape[-1] != module.in_features
        or not input.numel()
    ):
        return type(module).forward(module, input)
    return onednn_linear(input, weight, module.bias)


@functools.cache
def _is_faster_here() -> bool:
    describe = getattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": ""})
    processor = describe().get("cpu_name") or ""
    return (
        "AMD" in processor
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )
