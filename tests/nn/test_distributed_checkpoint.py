"""`torch.distributed.checkpoint` loads weights that were stored in other schemes."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from compact_forms import IQ4_NL, Q4_0, Q4_K, ZEROS, assert_same, compact_weight
from safetensors.torch import load_file
from stored import record_distributed
from support import ROOT
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.parallel.training.checkpoint.reader import PortableReader
from opdeck.quantization.weight import from_matrix

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
STORED = ROOT / "tests/stored/47f9230/distributed"


def layer_of(weight):
    layer = QuantizedLinear(600, 40, bits=4)
    layer.weight.data = weight
    layer.bias.data.normal_()
    return layer


def divided():
    matrix = compact_weight(*ZEROS).matrix.with_columns("divisor", torch.rand(600) + 0.5)
    return from_matrix(matrix, torch.float32)


@pytest.mark.parametrize("sets_state", [False, True], ids=["in place", "set_model_state_dict"])
def test_an_earlier_releases_int4_model_opens_with_its_values(sets_state):
    model = record_distributed.model()
    dcp.load(state := get_model_state_dict(model), storage_reader=PortableReader(STORED))
    if sets_state:
        set_model_state_dict(model := record_distributed.model(), state)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, values in load_file(STORED / "values.safetensors").items():
        assert torch.equal(model.get_parameter(name), values), name


@pytest.mark.parametrize(
    "own",
    [
        lambda: compact_weight(*Q4_0, seed=1),
        lambda: compact_weight(*IQ4_NL),  # whose tiles have the stored ones' shape
        lambda: QuantizedWeight.from_float(torch.randn(40, 600), 4),
        divided,  # which a state dict has whole
    ],
    ids=["the same", "a table", "tiles", "divided"],
)
def test_a_layer_takes_the_stored_scheme(tmp_path, own):
    stored, layer = layer_of(compact_weight(*Q4_0)), layer_of(own())
    dcp.save({"parts": [stored.state_dict()], "step": 3}, checkpoint_id=tmp_path)
    dcp.load(state := {"parts": [layer.state_dict()], "step": 0}, checkpoint_id=tmp_path)
    (other := layer_of(own())).load_state_dict(state["parts"][0])
    for each in (layer, other):
        assert_same(each.weight, stored.weight)
        assert torch.equal(each.bias, stored.bias) and state["step"] == 3


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: layer_of(compact_weight(*Q4_K)), "Size mismatch"),  # too few bits for int8
        (lambda: QuantizedLinear(640, 40), "Size mismatch"),
        (lambda: nn.Linear(600, 40), "Missing key"),
        (nn.Identity, "Missing key"),
    ],
    ids=["fewer bits", "another shape", "floats", "absent"],
)
def test_one_that_does_not_fit_changes_nothing(tmp_path, second, message):
    stored = nn.Sequential(layer_of(compact_weight(*Q4_K)), second())
    model = nn.Sequential(layer_of(compact_weight(*Q4_0)), QuantizedLinear(600, 40))
    dcp.save({"model": stored}, checkpoint_id=tmp_path)
    expected = copy.deepcopy(state := model.state_dict())
    with pytest.raises(dcp.CheckpointException, match=rf"{message}.* model\.1\."):
        dcp.load({"model": state}, checkpoint_id=tmp_path)
    for each in (state, model.state_dict()):
        torch.testing.assert_close(dict(each), dict(expected), rtol=0, atol=0)
