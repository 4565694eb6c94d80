"""A quantized output head that keeps its input's precision."""

import torch
from torch import Tensor, nn

from opdeck.nn import QuantizedLinear
from opdeck.ops.linear._functions import apply_weight
from opdeck.ops.linear._layout import BLOCK
from opdeck.ops.quantizer import fake_quantize


class QuantizedHead(QuantizedLinear):
    """Multiplies the input and what rounding takes from it, in one pass over the weights.

    A few of GPT-2's last hidden values are hundreds of times the others, which rounding a block to
    int8 would erase. That alone moves its perplexity by up to 8%.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested or torch._C._is_any_autocast_enabled():
            return super().forward(input)
        x = input.float()
        parts = torch.stack([x, x - fake_quantize(x, 8, BLOCK)])
        coarse, fine = apply_weight(parts, self.packed, None, self._layout)
        y = coarse + fine
        return (y if self.bias is None else y.add_(self.bias)).to(input.dtype)


def refine_head(model: nn.Module) -> None:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if type(head) is QuantizedLinear:
        head.__class__ = QuantizedHead
