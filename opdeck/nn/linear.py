"""A linear layer over a `QuantizedWeight`."""

import torch
from torch import Tensor, nn
from torch.types import Device

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck._utils.torch_internals import is_any_autocast_enabled, is_transformed
from opdeck.ops.linear.layout import BLOCK
from opdeck.ops.quantizer import fake_quantize
from opdeck.quantization.algorithms.fitting import choose_layout
from opdeck.quantization.weight import QuantizedWeight, multiply, zeros

from .layer_state import QuantizedLayerState, attach_state, require_quantized
from .libraries import foreign_layer
from .state_dict import tiles_of

# Many rows go in about so many pieces, or two products would triple the memory of the logits.
_PIECES, _LEAST_ROWS = 64, 24


class QuantizedLinear(nn.Linear):
    """`nn.Linear` with a frozen int8 or int4 weight. Make one with `from_float`.

    The constructor gives a layer of zeros, to load a state dict into.
    """

    weight: QuantizedWeight
    bias: nn.Parameter | None  # type: ignore[assignment]
    # An output head's. A few of GPT-2's last hidden values are hundreds of times the others, which
    # rounding a block to int8 would erase. That alone moves its perplexity by up to 8%.
    keeps_input_precision = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 8,
        group_size: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        layout = choose_layout(out_features, in_features, bits, group_size)
        added = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype))
        self.register_parameter("weight", nn.Parameter(zeros(layout, added.device, added.dtype)))
        self.register_parameter("bias", added if bias else None)
        attach_state(self, QuantizedLayerState(float_class=nn.Linear))

    @classmethod
    def from_float(
        cls, linear: nn.Module, bits: int = 8, group_size: int | None = None
    ) -> "QuantizedLinear":
        """Quantize an `nn.Linear` or a transformers `Conv1D`, which stays as it is.

        With no `group_size`, int8 has a scale for each row and int4 one for each 32 values.
        """
        foreign = foreign_layer(linear)
        if not (isinstance(linear, nn.Linear) or (foreign and not foreign.is_experts)):
            raise TypeError(f"expected an nn.Linear or a Conv1D, not {type(linear).__name__}")
        weight = linear.weight.detach()  # type: ignore[operator]
        if foreign and foreign.is_transposed:
            weight = weight.T
        if weight.dtype not in FLOAT_TYPES:
            raise TypeError(f"the weight must be float32, bfloat16 or float16, not {weight.dtype}")
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        quantized = QuantizedWeight.from_float(weight, bits, group_size)
        layer.register_parameter("weight", nn.Parameter(quantized))
        if isinstance(linear.bias, Tensor):
            layer.bias = nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    @property
    def bits(self) -> int:
        return self.weight.bits

    @property
    def group_size(self) -> int:
        return self.weight.group_size

    @property
    def packed(self) -> Tensor:
        """As in the state dict."""
        return tiles_of(self.weight)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float matrix that the weight stands for."""
        return self.weight.dequantize(dtype)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        require_quantized(self, name, param)
        super().register_parameter(name, param)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return nn.functional.linear(input, self.dequantize(), self.bias)
        if self.keeps_input_precision and not is_any_autocast_enabled():
            return _precise_product(input, self.weight, self.bias)
        return multiply(input, self.weight, self.bias)  # as `F.linear` would, but sooner

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}, group_size={self.group_size}"


def _precise_product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    rows = x.shape[:-1].numel()
    if torch.compiler.is_compiling() or is_transformed() or rows <= _LEAST_ROWS:
        return _with_remainder(x, weight, bias)
    if torch.is_grad_enabled():  # for its place in the autograd graph
        y = multiply(x, weight, bias)
    else:
        y = x.new_empty(*x.shape[:-1], weight.code_layout.out_features)
    step = max(rows // _PIECES, _LEAST_ROWS)
    pieces = (t.detach().flatten(0, -2).split(step) for t in (x, y))
    with torch.no_grad():
        for piece, into in zip(*pieces, strict=True):
            into.copy_(_with_remainder(piece, weight, bias))
    return y


def _with_remainder(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Multiplies the input and what rounding takes from it, in one pass over the weight."""
    wide = x.float()
    coarse, fine = multiply(torch.stack([wide, wide - fake_quantize(wide, 8, BLOCK)]), weight, None)
    y = coarse + fine
    return (y if bias is None else y.add_(bias)).to(x.dtype)
