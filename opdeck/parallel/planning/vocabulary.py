"""Finds the output head and the token embeddings that can be sharded by vocabulary."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .library import model_library
from .modules import has_plain_weight
from .tracing.trace import Trace


def vocabulary_layers(model: nn.Module, trace: Trace) -> list[nn.Module]:
    """Layers that share a weight are sharded together, if nothing else uses it, or not at all."""
    if not trace.calls:
        return []
    found: list[nn.Module] = []
    for layer in filter(has_plain_weight, _named_by(model)):
        weight = layer.weight
        tied = [m for m in model.modules() if any(p is weight for p in m._parameters.values())]
        if layer not in found and all(map(_can_shard, tied)) and trace.read.isdisjoint(tied):
            found += tied
    return found


def _named_by(model: nn.Module) -> Iterator[nn.Module]:
    """The output head and the embedding. A model from any library may define these two methods."""
    for getter in ("get_output_embeddings", "get_input_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            if isinstance(layer := getattr(model, getter)(), nn.Module):
                yield layer


def _can_shard(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Embedding):
        return type(layer) is nn.Linear
    is_known = type(layer) is nn.Embedding or model_library().is_embedding(layer)
    return is_known and layer.max_norm is None and not layer.scale_grad_by_freq
