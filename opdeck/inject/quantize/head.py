"""A quantized output head that keeps its input's precision."""

import torch
from torch import Tensor, nn

from opdeck._utils.torch_internals import is_any_autocast_enabled, is_transformed
from opdeck.nn import QuantizedLinear
from opdeck.nn.quantized_module import set_class
from opdeck.ops.linear.layout import BLOCK
from opdeck.ops.quantizer import fake_quantize
from opdeck.quantization.weight import multiply

from .planning import output_head

# Many rows go in about so many pieces, or the two products would triple the logits' memory.
_PIECES, _LEAST_ROWS = 64, 24


class QuantizedHead(QuantizedLinear):
    """Multiplies the input and what rounding takes from it, in one pass over the weights.

    A few of GPT-2's last hidden values are hundreds of times the others, which rounding a block to
    int8 would erase. That alone moves its perplexity by up to 8%.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested or is_any_autocast_enabled():
            return super().forward(input)
        rows = input.shape[:-1].numel()
        if torch.compiler.is_compiling() or is_transformed() or rows <= _LEAST_ROWS:
            return self._precisely(input)
        if torch.is_grad_enabled():  # for its place in the graph
            y = super().forward(input)
        else:
            y = input.new_empty(*input.shape[:-1], self.out_features)
        step = max(rows // _PIECES, _LEAST_ROWS)
        pieces = (t.detach().flatten(0, -2).split(step) for t in (input, y))
        with torch.no_grad():
            for x, into in zip(*pieces, strict=True):
                into.copy_(self._precisely(x))
        return y

    def _precisely(self, input: Tensor) -> Tensor:
        x = input.float()
        coarse, fine = multiply(torch.stack([x, x - fake_quantize(x, 8, BLOCK)]), self.weight, None)
        y = coarse + fine
        return (y if self.bias is None else y.add_(self.bias)).to(input.dtype)


def refine_head(model: nn.Module) -> None:
    head = output_head(model)
    if type(head) is QuantizedLinear:
        set_class(head, QuantizedHead)


def has_precise_head(model: nn.Module) -> bool:
    """False only if its head is a quantized layer that `refine_head` has not seen."""
    return type(output_head(model)) is not QuantizedLinear
