"""QuantizedWeight's pickle, in each version. After a new version, run this file to add its own."""

from pathlib import Path

import pytest
import torch
from torch import nn

from opdeck.nn import QuantizedWeight
from opdeck.ops import quantize
from opdeck.quantization.weight import _PICKLE_VERSION

CURRENT = Path(__file__).with_name(f"quantized-weight-v{_PICKLE_VERSION}.pt")
STORED = sorted({CURRENT, *CURRENT.parent.glob("quantized-weight-v*.pt")})


def describe(weight):
    scheme = (weight.bits, weight.group_size, weight.symmetric, weight.packing)
    return (*scheme, weight.dtype, isinstance(weight, nn.Parameter))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_it_opens_whole(path):
    stored = torch.load(path, weights_only=True)
    assert {description[3] for _, description, _ in stored} == {"tiles", "rows", "float"}
    for weight, description, values in stored:
        assert type(weight) is QuantizedWeight and describe(weight) == description
        assert torch.equal(weight.dequantize(), values)


def test_a_later_version_is_refused():
    rebuild, (version, *rest) = torch.load(CURRENT)[0][0].__reduce_ex__(2)
    with pytest.raises(ValueError, match=f"has version {version + 1}"):
        rebuild(version + 1, *rest)


def record():
    torch.manual_seed(0)
    x = torch.randn(2, 3, 40)
    weights = [
        nn.Parameter(QuantizedWeight.from_float(x[0], 8)),
        QuantizedWeight.from_float(x.bfloat16(), 4),
        QuantizedWeight.from_quantized(quantize(x[0], 2, 8, symmetric=False)),
        QuantizedWeight.from_float(x[1], 8).t(),
    ]
    with CURRENT.open("xb") as file:  # a stored file is never written again
        torch.save([(weight, describe(weight), weight.dequantize()) for weight in weights], file)


if __name__ == "__main__":
    record()
