"""A linear layer over a `QuantizedWeight`."""

import torch
from torch import Tensor, nn
from torch.types import Device

from opdeck._migrations.layer_pickles import fill_layer
from opdeck.quantization.algorithms.fitting import choose_layout
from opdeck.quantization.products import multiply, multiply_per_token, multiply_precisely
from opdeck.quantization.weight import QuantizedWeight, require_kernel_dtype, zeros

from .layer_state import STATE, QuantizedLayerState, attach_state, require_quantized
from .libraries import foreign_layer
from .state_dict import tiles_of


class QuantizedLinear(nn.Linear):
    """An `nn.Linear` with a frozen int8 or int4 weight.

    Make one with `from_float`. The constructor gives a layer of zeros, to load a state dict into.
    Gradients reach the input and the bias, and the backward pass keeps no float copy of the weight.
    `weight` is a `QuantizedWeight`, and only another of the same shape can replace it.

    The state dict holds `packed`, `format` and `bias`, and is the same on every device. A weight
    that `packed` cannot hold, such as act-order GPTQ, is stored as itself under `weight`. A state
    dict that does not fit is refused, and leaves the layer unchanged. Compact weights are never
    rounded again: the layer takes their scheme, except that a plain int8 layer refuses fewer bits.
    `torch.distributed.checkpoint.load` does the same, given the model's own state dict.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether the layer has a bias.
        bits: 8 or 4.
        group_size: The number of columns that share a scale, as for `QuantizedWeight.from_float`.
        device: Where the parameters are made.
        dtype: The float dtype of the bias, and of the values that the weight stands for.
    """

    weight: QuantizedWeight
    bias: nn.Parameter | None  # type: ignore[assignment]
    keeps_input_precision = False  # True for an output head, whatever weight it is given
    rounds_per_token = False  # True for an encoder's layer, likewise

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
        """Return a quantized copy of an `nn.Linear` or a transformers `Conv1D`.

        `bits` and `group_size` are as for `QuantizedWeight.from_float`. The copy's bias is frozen
        until you call `requires_grad_()`.
        """
        foreign = foreign_layer(linear)
        if not (isinstance(linear, nn.Linear) or (foreign and not foreign.is_experts)):
            raise TypeError(f"expected an nn.Linear or a Conv1D, not {type(linear).__name__}")
        weight = linear.weight.detach()  # type: ignore[operator]
        if foreign and foreign.is_transposed:
            weight = weight.T
        require_kernel_dtype(weight)
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        quantized = QuantizedWeight.from_float(weight, bits, group_size)
        layer.register_parameter("weight", nn.Parameter(quantized))
        if isinstance(linear.bias, Tensor):
            layer.bias = nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    @property
    def bits(self) -> int:
        """The width of one code of the weight."""
        return self.weight.bits

    @property
    def group_size(self) -> int:
        """The number of columns that share a scale."""
        return self.weight.group_size

    @property
    def packed(self) -> Tensor:
        """The state dict's `packed` entry. A write to it reaches the weight, on every device."""
        return tiles_of(self.weight)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the weight's values as a plain tensor."""
        return self.weight.dequantize(dtype)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        require_quantized(self, name, param)
        super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, object]) -> None:
        if STATE.attribute in state:
            super().__setstate__(state)
        else:
            fill_layer(self, state, nn.Linear)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return nn.functional.linear(input, self.dequantize(), self.bias)
        if self.keeps_input_precision:
            return multiply_precisely(input, self.weight, self.bias)
        if self.rounds_per_token:
            return multiply_per_token(input, self.weight, self.bias)
        return multiply(input, self.weight, self.bias)  # what `F.linear` does, with less dispatch

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bits={self.bits}, group_size={self.group_size}"
