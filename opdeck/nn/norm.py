"""torch's norm modules on opdeck's kernels."""

import torch
from torch import Tensor

from opdeck.ops.norm import layer_norm, rms_norm


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same constructor and state dict."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return super().forward(input)
        shape = self.normalized_shape
        if len(shape) == 1 and self.weight is not None:
            return layer_norm(input, self.weight, self.bias, self.eps)
        rows = _as_rows(input, shape)
        return layer_norm(rows, _flat(self.weight), _flat(self.bias), self.eps).view(input.shape)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same constructor and state dict."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_nested:
            return super().forward(x)
        shape, eps = self.normalized_shape, self.eps
        if eps is None:  # torch takes the precision that it computes in
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        if len(shape) == 1 and self.weight is not None:
            return rms_norm(x, self.weight, eps)
        return rms_norm(_as_rows(x, shape), _flat(self.weight), eps).view(x.shape)


def _as_rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(f"the input's shape {list(x.shape)} must end in {list(shape)}")
    return x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()
