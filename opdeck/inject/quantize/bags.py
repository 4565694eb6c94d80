"""Turns a model's `nn.EmbeddingBag`s into quantized tables, and back."""

from torch import nn

from opdeck._utils.objects.methods import has_own_forward
from opdeck._utils.tensors import FLOAT_TYPES, has_values
from opdeck.embeddings.serving.bag import QuantizedEmbeddingBag
from opdeck.nn.libraries import set_class

from .planning import MODES
from .structure import holders_of_weights, saves_itself


def quantize_bags(model: nn.Module, quantize: str, excluded: set[nn.Module]) -> int:
    """Quantize the plain bags, and return their number.

    A model with `save_pretrained` keeps them in float, since its files cannot hold a quantized one.
    """
    if saves_itself(model):
        return 0
    untied = {tied[0] for tied in holders_of_weights(model).values() if len(tied) == 1} - excluded
    bags = [
        (name, bag)
        for name, bag in model.named_modules()
        if type(bag) is nn.EmbeddingBag and bag in untied and _is_plain(bag)
    ]
    for name, bag in bags:
        try:
            QuantizedEmbeddingBag.convert(bag, MODES[quantize])
        except ValueError as error:
            raise ValueError(f"cannot quantize {name or 'the bag'}: {error}") from None
    return len(bags)


def dequantize_bag(bag: QuantizedEmbeddingBag, *, trainable: bool) -> None:
    """Make it an `nn.EmbeddingBag` again, in place."""
    values = bag.table.dequantize(0).to(bag.table.output_dtype).contiguous()
    del bag.table
    set_class(bag, nn.EmbeddingBag)
    bag.weight = nn.Parameter(values, trainable)


def _is_plain(bag: nn.EmbeddingBag) -> bool:
    weight = bag._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dtype not in FLOAT_TYPES:
        return False
    has_options = bag.mode == "max" or bag.max_norm is not None or bag.padding_idx is not None
    return has_values(weight) and not (has_own_forward(bag) or has_options)
