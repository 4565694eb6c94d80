"""Chooses the layers that round their input differently: the output head, and an encoder's layers.

The choice is made when a model is quantized or opened from another project's checkpoint. Copies,
pickles and saved folders keep it, and a state dict does not.
"""

from torch import nn

from opdeck.inject.libraries import LIBRARIES
from opdeck.nn.layers import is_bare_product, quantized_weights
from opdeck.nn.linear import QuantizedLinear
from opdeck.quantization.products import suits_per_token

from .structure import output_head, token_embeddings


def refine_head(model: nn.Module) -> None:
    """Make the output head keep the precision of its input."""
    head = output_head(model)
    if head is not None and is_bare_product(head):
        head.keeps_input_precision = True  # type: ignore[assignment]
    # A head may be of any class, or the model may multiply by its embeddings' weight itself.
    for module in token_embeddings(model).union([] if head is None else head.modules()):
        for weight in quantized_weights(module).values():
            weight.to_local().keeps_input_precision = True


def has_precise_head(model: nn.Module) -> bool:
    """False only if the head is a `QuantizedLinear` that `refine_head` has not marked."""
    head = output_head(model)
    return head is None or not is_bare_product(head)


def round_per_token(model: nn.Module) -> None:
    """Make encoders' int8 layers use one input scale per token. Call it after `refine_head`.

    A layer qualifies if it has 256 to 65,536 inputs, in whole groups of a multiple of 32. In a
    tensor-parallel encoder, each rank scales its own shard of a token.
    """
    for library in LIBRARIES:
        for encoder in library.encoders(model):
            for layer in encoder.modules():
                if isinstance(layer, QuantizedLinear) and is_bare_product(layer):
                    weight = layer.weight.to_local()
                    if suits_per_token(weight.code_layout):
                        layer.rounds_per_token = weight.rounds_per_token = True


def rounds_per_token(model: nn.Module) -> bool:
    """Whether any layer of the model rounds its input per token."""
    return any(vars(module).get("rounds_per_token") for module in model.modules())
