"""A linear layer and an embedding over one `QuantizedWeight`."""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES, is_conv1d
from opdeck.quantization.algorithms.fitting import choose_layout
from opdeck.quantization.weight import QuantizedWeight, from_tiles, look_up, multiply

from .quantized_module import QuantizedModule, in_tiles, packed_of, zeros


class _OneWeight(QuantizedModule):
    weight: QuantizedWeight

    @property
    def bits(self) -> int:
        return self.weight.bits

    @property
    def group_size(self) -> int:
        return self.weight.group_size

    @property
    def packed(self) -> Tensor:
        return packed_of(self.weight, in_tiles(self.weight))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The float matrix that the weight stands for."""
        return self.weight.dequantize(dtype)

    requires_grad_ = nn.Module.requires_grad_  # the weight stays frozen

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (packed := state["_parameters"].pop("packed", None)) is not None:  # release bcdf629's
            weight = from_tiles(packed.detach(), state.pop("_layout"), state.pop("_dtype"))
            # Tied modules come with the same `packed`, which so hands the weight on.
            weight = vars(packed).setdefault("weight", nn.Parameter(weight))
            state["_parameters"] = {"weight": weight, **state["_parameters"]}
        super().__setstate__(state)


class QuantizedLinear(_OneWeight, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with a frozen int8 or int4 weight. Make one with `from_float`.

    The constructor gives a layer of zeros, to load a state dict into.
    """

    bias: nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 8,
        group_size: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        layout = choose_layout(out_features, in_features, bits, group_size)
        added = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype))
        self.register_parameter("weight", nn.Parameter(zeros(layout, added.device, added.dtype)))
        self.register_parameter("bias", added if bias else None)

    @classmethod
    def from_float(
        cls, linear: nn.Module, bits: int = 8, group_size: int | None = None
    ) -> "QuantizedLinear":
        """Quantize an `nn.Linear` or a transformers `Conv1D`, which stays as it is.

        With no `group_size`, int8 has a scale for each row and int4 one for each 32 values.
        """
        if not isinstance(linear, nn.Linear) and not is_conv1d(linear):
            raise TypeError(f"expected an nn.Linear or a Conv1D, not {type(linear).__name__}")
        weight: Any = linear.weight.T if is_conv1d(linear) else linear.weight
        if weight.dtype not in FLOAT_TYPES:
            raise TypeError(f"the weight must be float32, bfloat16 or float16, not {weight.dtype}")
        layer = cls(weight.shape[1], weight.shape[0], bias=False, device="meta")
        quantized = QuantizedWeight.from_float(weight.detach(), bits, group_size)
        layer.register_parameter("weight", nn.Parameter(quantized))
        if isinstance(linear.bias, Tensor):
            layer.bias = nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return nn.functional.linear(input, self.dequantize(), self.bias)
        return multiply(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, bits={self.bits}, group_size={self.group_size}"
        )


class QuantizedEmbedding(_OneWeight, nn.Embedding):  # type: ignore[misc]
    """What injection turns an `nn.Embedding` into. A tied head holds the same weight."""

    def forward(self, input: Tensor) -> Tensor:
        return look_up(self.weight, input)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}"


class QuantizedScaledEmbedding(QuantizedEmbedding):
    """The same for those of transformers that multiply their rows, as Gemma's does."""

    embed_scale: Tensor | float

    def forward(self, input: Tensor) -> Tensor:
        rows, scale = look_up(self.weight, input), self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)
