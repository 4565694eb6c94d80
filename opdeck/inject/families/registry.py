"""Finds the families in this folder, and answers what the rest of opdeck asks about them."""

import importlib
import pkgutil
from pathlib import Path

from torch import nn

from opdeck.parallel import Policy
from opdeck.quantization.formats.gguf.architecture import Architecture

from .family import Family

_MODELS = "transformers.models."


def _discover() -> dict[str, Family]:
    families = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if file.name != "registry":
            for value in vars(importlib.import_module(f".{file.name}", __package__)).values():
                if isinstance(value, Family):
                    families[value.package] = value
    return families


FAMILIES = _discover()  # by package

_FEED_FORWARDS = [family.feed_forward for family in FAMILIES.values() if family.feed_forward]
# These names match in any model, whether its family is known or not.
UP_PROJECTIONS = tuple(sorted({name for block in _FEED_FORWARDS for name in block.up}))
DOWN_PROJECTIONS = tuple(sorted({block.down for block in _FEED_FORWARDS}))
SENSITIVE_LAYERS = frozenset(n for family in FAMILIES.values() for n in family.sensitive_layers)

GGUF_ARCHITECTURES: tuple[Architecture, ...] = tuple(f.gguf for f in FAMILIES.values() if f.gguf)


def is_model_class(kind: type) -> bool:
    """Whether it is one of the classes of transformers' models, and not a subclass."""
    return kind.__module__.startswith(_MODELS)


def family_of(kind: type) -> Family | None:
    """The family of one of transformers' classes. A subclass has none, as its code may differ."""
    if not is_model_class(kind):
        return None
    return FAMILIES.get(kind.__module__.removeprefix(_MODELS).rpartition(".")[0])


def feed_forward_norm(layer: nn.Module) -> nn.Module | None:
    """The child of a decoder's layer whose weight scales the feed-forward block's input."""
    family = family_of(type(layer))
    if family is None or family.feed_forward is None or family.feed_forward.norm is None:
        return None
    return getattr(layer, family.feed_forward.norm, None)


def builtin_policy(kind: type, module: nn.Module) -> Policy | None:
    """How `module` is sharded as an instance of `kind`, which is its class or a base of that."""
    if (family := family_of(kind)) is None:
        return None
    policy = family.policies.get(kind.__name__.removeprefix(family.prefix))
    return policy(module) if callable(policy) else policy
