"""torch's norm modules on opdeck's kernels. They fall back to torch's where a device has none."""

import torch
from torch import Tensor

from opdeck.ops.norm.functions import fastest_norm


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on opdeck's kernel, with the same constructor and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return super().forward(input)
        shape, weight, bias = self.normalized_shape, self.weight, self.bias
        if len(shape) == 1 and weight is not None:
            return fastest_norm(input, weight, bias, self.eps, False)
        rows = _as_rows(input, shape)
        return fastest_norm(rows, _flat(weight), _flat(bias), self.eps, False).view(input.shape)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on opdeck's kernel, with the same constructor and state dict."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_nested:
            return super().forward(x)
        shape, weight, eps = self.normalized_shape, self.weight, self.eps
        if eps is None:  # torch takes the precision that it computes in
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        if len(shape) == 1 and weight is not None:
            return fastest_norm(x, weight, None, eps, True)
        return fastest_norm(_as_rows(x, shape), _flat(weight), None, eps, True).view(x.shape)


def _as_rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(f"the input's shape {list(x.shape)} must end in {list(shape)}")
    return x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()
