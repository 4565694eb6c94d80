"""The output head, which keeps its input's precision."""

from torch import nn

from opdeck.nn.layers import is_bare_product, quantized_weights

from .planning import output_head, token_embeddings


def refine_head(model: nn.Module) -> None:
    head = output_head(model)
    if head is not None and is_bare_product(head):
        head.keeps_input_precision = True  # type: ignore[assignment]
    # A head may be of any class, or the model may multiply by its embeddings' weight itself.
    for module in token_embeddings(model).union([] if head is None else head.modules()):
        for weight in quantized_weights(module).values():
            weight.to_local().keeps_input_precision = True


def has_precise_head(model: nn.Module) -> bool:
    """False only if its head is a quantized layer that `refine_head` has not seen."""
    head = output_head(model)
    return head is None or not is_bare_product(head)
