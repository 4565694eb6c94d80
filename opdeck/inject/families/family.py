"""The record of one family of transformers' models. Whatever it leaves out, the family lacks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import nn

from opdeck.parallel import Policy
from opdeck.quantization.formats.gguf.architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    """The children of a feed-forward block. A block of any model with such children counts."""

    up: tuple[str, ...]
    down: str
    norm: str | None = None  # its sibling whose weight scales its input, in this family only


@dataclass(frozen=True, kw_only=True)
class Family:
    package: str  # its folder in `transformers.models`
    prefix: str  # of its classes' names

    wraps_generate: bool = False  # its own `generate` hands unknown arguments on to transformers'
    is_encoder: bool = False  # with this, a pass can skip its padding or become one graph

    feed_forward: FeedForward | None = None
    sensitive_layers: tuple[str, ...] = ()  # int4 has int8's bytes for these, in any model

    # For classes that bring no plan of their own or an ambiguous one, by the rest of their names.
    policies: Mapping[str, Policy | Callable[[nn.Module], Policy]] = field(default_factory=dict)

    gguf: Architecture | None = None
