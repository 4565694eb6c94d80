"""Turns a model's `nn.EmbeddingBag`s into quantized tables."""

from torch import nn

from opdeck._utils.tensors import FLOAT_TYPES, has_values
from opdeck.embeddings.serving.bag import QuantizedEmbeddingBag
from opdeck.inject.rollback import is_unpatched

from .planning import MODES, holders_of_weights


def quantize_bags(model: nn.Module, quantize: str, excluded: set[nn.Module]) -> int:
    """Counts them. A model with `save_pretrained` keeps its own: its file has no place for one."""
    if any(hasattr(module, "save_pretrained") for module in model.modules()):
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
    return has_values(weight) and is_unpatched(bag) and not has_options
