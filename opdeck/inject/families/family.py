"""What opdeck knows of one family of transformers' models. Only the names are required."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import nn

from opdeck.parallel import Policy
from opdeck.quantization.formats.gguf.architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    """The names of a feed-forward block's layers. They match in models of any family."""

    up: tuple[str, ...]
    down: str
    norm: str | None = None  # the norm before the block, in this family only


@dataclass(frozen=True, kw_only=True)
class Family:
    package: str  # its folder in `transformers.models`
    prefix: str  # what its classes' names start with

    wraps_generate: bool = False  # its own `generate` passes unknown arguments on
    is_encoder: bool = False  # a forward pass may skip its padding or run as one graph

    feed_forward: FeedForward | None = None
    sensitive_layers: tuple[str, ...] = ()  # int4 budgets 8 bits for layers of these names

    # Tensor-parallel policies for classes whose own plan is missing or ambiguous, keyed by the
    # class's name without `prefix`.
    policies: Mapping[str, Policy | Callable[[nn.Module], Policy]] = field(default_factory=dict)

    gguf: Architecture | None = None
