"""Runs a rank's fp32 slices on oneDNN, on the processors where torch's default is slower.

torch sends fp32 products to MKL, which reaches about half of oneDNN's speed on AMD with AVX-512.
"""

import torch
from torch import Tensor, nn

from opdeck._utils.torch_internals import is_any_autocast_enabled, onednn_linear
from opdeck.parallel.shards.spec import CUTS

_MIN_WEIGHTS = 1 << 18  # a smaller product may not repay oneDNN's cost for each call


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if (
            torch.is_grad_enabled()
            or torch.compiler.is_compiling()
            or is_any_autocast_enabled()
            or type(input) is not Tensor
            or not (input.is_cpu and weight.is_cpu and input.dtype is weight.dtype is torch.float32)
            or input.dim() < 2
            or input.shape[-1] != self.in_features
            or not input.numel()
        ):
            return super().forward(input)
        return onednn_linear(input, weight, self.bias)


def speed_up_shards(model: nn.Module) -> None:
    if _onednn_is_faster():
        for module in model.modules():
            is_large = type(module) is nn.Linear and module.weight.numel() >= _MIN_WEIGHTS
            if is_large and CUTS in vars(module):
                module.__class__ = OneDnnLinear


def _onednn_is_faster() -> bool:
    describe = getattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": ""})
    processor = describe().get("cpu_name") or ""
    return (
        "AMD" in processor
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )
