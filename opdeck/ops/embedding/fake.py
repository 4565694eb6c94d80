"""The result's shape. The reference reads values, so it cannot stand in."""

from typing import Any

from torch import Tensor

from ._checks import output_shape


def embedding_lookup(weights: Tensor, *rest: Any) -> Tensor:
    return weights.new_empty(output_shape(weights, *rest), dtype=rest[-1])
