"""`SentenceTransformer.encode`, the only place that knows which output will be used."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from opdeck.graphs.guards.trace import is_user_object, trust
from opdeck.inject.padding import Consumer, consumed_by

# The number of positional arguments of `encode` that come before `output_value`.
_BEFORE_OUTPUT_VALUE = 5

trust("sentence_transformers")


def encode(stock: Callable[..., object], model: nn.Module, /, *args: Any, **kwargs: Any) -> object:
    encoder = getattr(next(model.children(), None), "auto_model", None)
    output = kwargs.get("output_value", "sentence_embedding")
    is_pooled = output == "sentence_embedding" and len(args) <= _BEFORE_OUTPUT_VALUE
    if encoder is None or not is_pooled or is_user_object(model):
        return stock(model, *args, **kwargs)
    with consumed_by(Consumer(model, encoder, _sentence_embedding, None)):
        return stock(model, *args, **kwargs)


def _sentence_embedding(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    return model({"input_ids": ids, "attention_mask": mask})["sentence_embedding"]
