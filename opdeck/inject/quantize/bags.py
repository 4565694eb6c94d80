"""Turns a model's `nn.EmbeddingBag`s into quantized tables."""

from torch import nn

from opdeck._utils.objects.methods import has_own_forward
from opdeck._utils.tensors import FLOAT_TYPES, has_values
from opdeck.embeddings.serving.bag import QuantizedEmbeddingBag

from .planning import MODES, holders_of_weights, saves_itself


def quantize_bags(model: nn.Module, quantize: str, excluded: set[nn.Module]) -> int:
    """Counts them. A model that saves itself keeps its own: its files have no place for one."""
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


def _is_plain(bag: nn.EmbeddingBag) -> bool:
    weight = bag._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dtype not in FLOAT_TYPES:
        return False
    has_options = bag.mode == "max" or bag.max_norm is not None or bag.padding_idx is not None
    return has_values(weight) and not (has_own_forward(bag) or has_options)
