"""Runs LoRA's two matrices on opdeck's kernel, where their base layer is quantized.

Eager calls and graphs then share one kernel, so a graph pass can merge the adapters of one input
and still give the same bits. peft's own code still chooses the adapters and scales them.
"""

from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.graphs.modes import is_plain_inference
from opdeck.nn.layers import base_layer, is_quantized
from opdeck.nn.libraries import set_class
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.low_rank.operators import LowRankBuilder, thin_linear

# On an accelerator, torch's matmul is faster for more tokens than this.
_MOST_INPUTS_ON_DEVICE = 16
_PLAIN_TENSORS = (Tensor, nn.Parameter)


class LoraFactor(nn.Linear):
    """The class of `lora_A` and `lora_B` beside a quantized layer.

    It is an `nn.Linear` that runs opdeck's kernel when gradients are off: always on the CPU, and
    for up to 16 tokens on a GPU. With gradients on, it runs `nn.Linear`'s own code.
    """

    __module__ = "opdeck.integrations.peft"  # its name in pickles

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if self.bias is None and is_plain_inference() and _suits_kernel(input, weight):
            return thin_linear(input, weight)
        return super().forward(input)


def _suits_kernel(x: Tensor, weight: Tensor) -> bool:
    if type(x) not in _PLAIN_TENSORS or type(weight) not in _PLAIN_TENSORS or x.is_nested:
        return False
    if x.dtype is not weight.dtype or x.dtype not in FLOAT_TYPES or x.device != weight.device:
        return False
    is_few = x.is_cpu or x.shape[:-1].numel() <= _MOST_INPUTS_ON_DEVICE
    return is_few and has_kernel(LowRankBuilder, "thin_linear", x.device.type)


def follow_base_layer(tuner: nn.Module) -> None:
    """Make the tuner's factors `LoraFactor`s if its base layer is quantized, or else plain."""
    holders = [child for name, child in tuner.named_children() if name in ("lora_A", "lora_B")]
    for factor in (factor for holder in holders for factor in holder.children()):
        if type(factor) in (nn.Linear, LoraFactor):
            set_class(factor, LoraFactor if is_quantized(base_layer(tuner)) else nn.Linear)
