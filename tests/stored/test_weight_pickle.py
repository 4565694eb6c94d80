"""QuantizedWeight's pickle, in each version. After a new version, run this file to add its own."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from compact_forms import compact_weight
from support import run_python
from torch import nn

from opdeck.nn import QuantizedWeight
from opdeck.ops.linear.packings.schemes import SCHEMES, TABLES
from opdeck.quantization.weight import PICKLE_VERSION

CURRENT = Path(__file__).with_name(f"quantized-weight-v{PICKLE_VERSION}.pt")
STORED = sorted({CURRENT, *CURRENT.parent.glob("quantized-weight-v*.pt")})


def describe(weight):
    scheme = (weight.bits, weight.group_size, weight.symmetric, weight.packing)
    return (*scheme, weight.dtype, isinstance(weight, nn.Parameter))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_it_opens_whole(path):
    stored = torch.load(path, weights_only=True)
    packings = set(SCHEMES) if path.stem.endswith("v3") else {"tiles", "rows", "float"}
    assert {description[3] for _, description, _ in stored} == packings
    for weight, description, values in stored:
        assert type(weight) is QuantizedWeight and describe(weight) == description
        assert torch.equal(weight.dequantize(), values)


def test_a_later_version_is_refused():
    rebuild, (state,) = torch.load(CURRENT)[0][0].__reduce_ex__(2)
    with pytest.raises(ValueError, match=f"has version {PICKLE_VERSION + 1}"):
        rebuild({**state, "version": PICKLE_VERSION + 1})


def test_only_a_compact_weight_needs_version_3():
    weights = (QuantizedWeight.from_float(torch.ones(2, 32), 4), compact_weight("signed, float16"))
    assert [weight.__reduce_ex__(2)[1][0]["version"] for weight in weights] == [2, 3]


def test_it_names_only_its_public_class():
    opcodes = pickletools.genops(pickle.dumps(torch.load(CURRENT)[0][0], 2))
    names = {name for opcode, name, _ in opcodes if opcode.name == "GLOBAL"}
    assert {name for name in names if "opdeck" in name} == {"opdeck.nn QuantizedWeight"}


def test_importing_opdeck_nn_is_enough_for_weights_only():
    code = "import sys, torch, opdeck.nn\nfor f in sys.argv[1:]: torch.load(f, weights_only=True)"
    run_python(code, *STORED)


def record():
    weights = []
    for at, (packing, scheme) in enumerate(SCHEMES.items()):
        bits = 4 if scheme.levels in TABLES else (4, 5, 6, 8)[at % 4]
        weights.append(compact_weight(packing, bits, (16, 32, 64)[at % 3], (2, 40)))
    weights[0] = nn.Parameter(weights[0].bfloat16())
    with CURRENT.open("xb") as file:  # a stored file is never written again
        torch.save([(weight, describe(weight), weight.dequantize()) for weight in weights], file)


if __name__ == "__main__":
    record()
