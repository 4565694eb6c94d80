"""Finds the output head and the token embeddings that can be split by vocabulary."""

import contextlib
import functools
import inspect
import re
import sys
from typing import Any

from torch import nn

from ._modules import has_plain_weight


def vocabulary_layers(model: nn.Module, ranks: int) -> list[nn.Module]:
    """Layers that share a weight are split all together or not at all."""
    layers: dict[nn.Module, None] = {}
    for getter in ("get_output_embeddings", "get_input_embeddings"):
        found = None
        with contextlib.suppress(AttributeError, NotImplementedError):
            found = getattr(model, getter)()
        if not isinstance(found, nn.Module) or not has_plain_weight(found):
            continue
        weight: Any = found.weight
        tied = [m for m in model.modules() if any(p is weight for p in m._parameters.values())]
        if len(weight) >= ranks and all(_splits(model, layer) for layer in tied):
            layers.update(dict.fromkeys(tied))
    return list(layers)


def _splits(model: nn.Module, layer: nn.Module) -> bool:
    if isinstance(layer, nn.Embedding):
        known = type(layer) is nn.Embedding or type(layer).__name__.endswith("ScaledWordEmbedding")
        known = known and layer.max_norm is None and not layer.scale_grad_by_freq
    else:
        known = type(layer) is nn.Linear
    return known and not _is_read_directly(model, layer)


def _is_read_directly(model: nn.Module, layer: nn.Module) -> bool:
    """Whether the model's code uses the layer's weight without calling it, and so needs it all."""
    for path, module in model.named_modules(remove_duplicate=False):
        if module is layer:
            names = path.split(".")
            for depth in range(len(names)):
                owner = model.get_submodule(".".join(names[:depth]))
                use = re.escape(".".join(["self", *names[depth:], "weight"]))
                if re.search(rf"{use}\b(?!\.dtype|\.device| = )", _source(type(owner).__module__)):
                    return True
    return False


@functools.lru_cache(maxsize=8)
def _source(module_name: str) -> str:
    try:
        return inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):
        return ""
