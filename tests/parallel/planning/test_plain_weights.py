"""Only a weight that is an ordinary parameter can be replaced by its shard."""

import pytest
import torch
from torch import nn

from opdeck.nn import QuantizedLinear
from opdeck.parallel.planning.modules import has_plain_weight


def without_weight():
    layer = nn.Linear(4, 4)
    layer.weight = None
    return layer


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Linear(4, 4), True),
        (lambda: nn.Embedding(4, 4), True),
        (nn.ReLU, False),
        (without_weight, False),
        (lambda: QuantizedLinear(4, 4), False),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), False),
        (lambda: nn.LazyLinear(4), False),
        (lambda: torch.jit.script(nn.ReLU()), False),  # its parameters have no `get`
    ],
)
def test_has_plain_weight(make, expected):
    assert has_plain_weight(make()) is expected
