"""Finds the output head and the token embeddings that can be split by vocabulary."""

import contextlib
from typing import Any

from torch import nn

from .experiments.trial import Trial
from .modules import has_plain_weight


def vocabulary_layers(model: nn.Module, trial: Trial) -> list[nn.Module]:
    """Layers that share a weight are split all together, if nothing else uses it, or not at all."""
    ties = []
    for getter in ("get_output_embeddings", "get_input_embeddings") if trial.calls else ():
        found: Any = None
        with contextlib.suppress(AttributeError, NotImplementedError):
            found = getattr(model, getter)()
        if isinstance(found, nn.Module) and has_plain_weight(found):
            weight: Any = found.weight
            tied = [m for m in model.modules() if any(p is weight for p in m._parameters.values())]
            if all(map(_splits, tied)) and tied not in ties and trial.read.isdisjoint(tied):
                ties.append(tied)
    return [layer for tied in ties for layer in tied]


def _splits(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Embedding):
        return type(layer) is nn.Linear
    known = type(layer) is nn.Embedding or type(layer).__name__.endswith("ScaledWordEmbedding")
    return known and layer.max_norm is None and not layer.scale_grad_by_freq
