"""QuantizedWeight's pickle, in each version. After a new version, run this file to add its own."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from support import run_python
from torch import nn

from opdeck.nn import QuantizedWeight
from opdeck.ops import quantize
from opdeck.quantization.weight import PICKLE_VERSION

CURRENT = Path(__file__).with_name(f"quantized-weight-v{PICKLE_VERSION}.pt")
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
    rebuild, (state,) = torch.load(CURRENT)[0][0].__reduce_ex__(2)
    with pytest.raises(ValueError, match=f"has version {PICKLE_VERSION + 1}"):
        rebuild({**state, "version": PICKLE_VERSION + 1})


def test_it_names_only_its_public_class():
    opcodes = pickletools.genops(pickle.dumps(torch.load(CURRENT)[0][0], 2))
    names = {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL"}
    assert {name for name in names if "opdeck" in name} == {"opdeck.nn QuantizedWeight"}


def test_importing_opdeck_nn_is_enough_for_weights_only():
    code = "import sys, torch, opdeck.nn\nfor f in sys.argv[1:]: torch.load(f, weights_only=True)"
    run_python(code, *STORED)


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
