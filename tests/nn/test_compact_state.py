"""Compact weights in state dicts, copies, writes and broadcasts."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from compact_forms import (
    IQ4_NL,
    MXFP4,
    Q4_0,
    Q4_K,
    Q6_K,
    Q8_0,
    ZEROS,
    assert_same,
    compact_weight,
    form_of,
)
from safetensors.torch import load, load_file, save
from support import ROOT
from torch import nn

from opdeck import dequantize_model
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.ops import dequantize, quantize
from opdeck.quantization.weight import from_matrix
from opdeck.testing import run_on_ranks

STORED = ROOT / "tests/stored/compact-layers-v2.safetensors"
FORMS = [Q4_0, Q4_K, Q6_K, Q8_0, IQ4_NL, MXFP4, ZEROS]
each_form = pytest.mark.parametrize("form", FORMS, ids=str)


def layer_of(weight):
    layer = QuantizedLinear(weight.shape[1], weight.shape[0], bias=False, bits=4)
    layer.weight.data = weight
    return layer


def compact_layer(form, seed=0):
    return layer_of(compact_weight(*form, seed=seed))


@each_form
def test_a_state_dict_has_plain_tensors_that_any_int4_layer_takes(form):
    layer = compact_layer(form)
    state = layer.state_dict()
    assert state.keys() == {"packed", "format"} and {*map(type, state.values())} == {torch.Tensor}
    assert state["format"][:5].tolist() == [2, *layer.weight.code_layout]
    emptied = compact_layer(form, 1).to("meta").to_empty(device="cpu")
    assert form_of(emptied.weight) == form
    for other in (QuantizedLinear(600, 40, False, bits=4), compact_layer(Q4_0, 1), emptied):
        weight = other.weight
        other.load_state_dict(load(save(state)))
        assert other.weight is weight and weight.packed.data_ptr() != state["packed"].data_ptr()
        assert_same(weight, layer.weight)
    assigned = QuantizedLinear(600, 40, False, bits=4, device="meta")
    assigned.load_state_dict(state, assign=True)
    assert assigned.weight.packed.data_ptr() == state["packed"].data_ptr()
    for twin in (assigned, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(twin.weight, layer.weight)
    assert torch.equal(dequantize_model(assigned).weight, layer.dequantize())


def test_the_version_2_fixture_loads():
    stored, layer = load_file(STORED), QuantizedLinear(40, 2, False, bits=4)
    for at, form in enumerate(FORMS):
        layer.load_state_dict({key: stored[f"{at}.{key}"] for key in ("packed", "format")})
        assert form_of(layer.weight) == form
        assert torch.equal(layer.dequantize(), stored[f"{at}.values"])


def test_what_earlier_releases_held_loads_as_it_was_and_back_again():
    floats, layer = torch.randn(40, 600), compact_layer(Q6_K)
    today = copy.deepcopy(layer.state_dict())
    wide = QuantizedWeight.from_quantized(quantize(floats, 4, 32, symmetric=False))
    for old in (wide, *(QuantizedWeight.from_float(floats, bits, 32) for bits in (4, 8))):
        layer.load_state_dict(layer_of(old).state_dict())
        assert_same(layer.weight, old)
        layer.load_state_dict(today)
        assert_same(layer.weight, compact_weight(*Q6_K))
    layer.load_state_dict({"weight": compact_weight(*IQ4_NL)})
    assert_same(layer.weight, compact_weight(*IQ4_NL))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["format"][0].fill_(3), "format version 3"),
        (lambda s: s["format"][1].fill_(41), "stored as"),
        (lambda s: s["format"][3].fill_(7), "bits must be"),
        (lambda s: s["format"][4].fill_(0), "damaged"),
        (lambda s: s["format"][5].fill_(9), "names no scheme"),
        (lambda s: s.update(format=s["format"][:5]), "names no scheme"),
        (lambda s: s.update(packed=s["packed"][:, 1:]), "packed is"),
        (lambda s: s.update(packed=s["packed"][None]), "packed holds"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(change, message):
    layer, state = compact_layer(Q4_0), compact_layer(Q4_K).state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert_same(layer.weight, compact_weight(*Q4_0))


def test_an_int8_layer_refuses_fewer_bits():
    layer = QuantizedLinear(600, 40, False)
    with pytest.raises(RuntimeError, match="stored as"):
        layer.load_state_dict(compact_layer(Q4_K).state_dict())
    layer.load_state_dict(compact_layer(Q8_0).state_dict())
    assert_same(layer.weight, compact_weight(*Q8_0))


@each_form
def test_whole_values_are_quantized_in_its_scheme(form):
    stack, floats = compact_weight(*form, (2, 40, 600)), torch.randn(40, 600)
    other = compact_weight(*(Q4_0 if form == IQ4_NL else IQ4_NL))  # those two have one shape
    for values in (floats, other, QuantizedWeight.from_float(floats, 4)):
        weight = compact_weight(*form).copy_(values)
        assert form_of(weight) == form and (weight - values).norm() < 0.15 * values.norm()
        stack[1].copy_(values)
        assert_same(stack[1], weight)
    weight.data = floats
    assert_same(weight, compact_weight(*form).copy_(floats))
    assert_same(weight.copy_(stack[0]), compact_weight(*form))
    with pytest.raises(ValueError, match="NaN"):
        weight.copy_(floats / 0)
    assert_same(weight, compact_weight(*form))
    tiles = QuantizedWeight.from_float(floats, *form[1:]) if form[1] in (4, 8) else weight
    assert (tiles.copy_(weight) - weight).norm() < 0.15 * weight.norm()


@pytest.mark.parametrize("form", [Q4_K, Q6_K, ("signed, float16", 8, 16)], ids=str)
def test_an_adapter_merges_into_int8_and_gives_the_codes_back(form):
    import peft  # not at the top of the file, which each rank imports

    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    (tuner,) = peft.inject_adapter_in_model(config, nn.Sequential(layer := compact_layer(form)))
    expected = layer.dequantize() + tuner.get_delta_weight("default")
    tuner.merge()
    assert layer.bits == 8 and layer.weight.nbytes <= 9 / 8 * 48 * 640
    assert (layer.dequantize() - expected).norm() < 0.02 * expected.norm()
    tuner.unmerge()
    assert_same(layer.weight, compact_weight(*form))


def check_broadcast():
    rank = dist.get_rank()
    dist.broadcast(weight := compact_weight(*Q6_K, seed=rank), 0)
    assert_same(weight, compact_weight(*Q6_K))
    for form in (IQ4_NL, Q6_K):
        weight = compact_weight(*(form if rank else Q4_0))
        if rank:
            with pytest.raises(RuntimeError, match="another scheme"):
                dist.broadcast(weight, 0)
            assert_same(weight, compact_weight(*form))
        else:
            dist.broadcast(weight, 0)
    model = nn.Sequential(compact_layer(Q4_K), nn.Linear(40, 2))
    nn.parallel.DistributedDataParallel(model)
    assert_same(model[0].weight, compact_weight(*Q4_K))


def test_a_broadcast_sends_the_codes_and_refuses_another_scheme():
    run_on_ranks(check_broadcast, 2)


def test_asymmetric_int8_from_the_quantizer_is_on_the_kernel():
    q = quantize(torch.randn(40, 600) + 1, 8, 64, symmetric=False)
    weight = QuantizedWeight.from_quantized(q)
    assert form_of(weight) == ("offsets, float32", 8, 64) and torch.equal(weight, dequantize(q))


@pytest.mark.parametrize("part", ["order", "divisor"])
def test_a_weight_with_a_number_for_each_column(part):
    plain = compact_weight(*ZEROS)
    numbers = torch.randperm(600) if part == "order" else torch.rand(600) + 0.5
    weight = from_matrix(plain.matrix.with_columns(part, numbers), torch.float32)
    values = plain.dequantize()[:, numbers.argsort()] if part == "order" else plain / numbers
    x = torch.randn(3, 600)
    assert torch.equal(weight, values) and not weight.symmetric
    assert (weight.linear(x) - x @ values.T).norm() < 0.02 * (x @ values.T).norm()
    for dim in (0, 1) if part == "divisor" else (0,):
        pieces = weight.split([20, weight.shape[dim] - 20] if dim == 0 else [128, 472], dim)
        assert all(map(torch.equal, pieces, values.split([p.shape[dim] for p in pieces], dim)))
        joined = torch.cat(pieces, dim)
        assert form_of(joined) == form_of(weight) and torch.equal(joined, values)
    for join in (torch.cat, torch.stack):
        assert torch.equal(join([weight, plain]), join([values, plain.dequantize()]))
    assert torch.equal(torch.stack([weight, weight])[1], values)
    assert not torch.equal(plain.clone().detach().copy_(weight), plain)

    layer = layer_of(weight).to("meta").to_empty(device="cpu")
    for state in (
        layer_of(plain).state_dict(),
        pickle.loads(pickle.dumps(layer_of(weight).state_dict())),
    ):
        layer.load_state_dict(state)
    assert form_of(layer.weight) == form_of(weight) and torch.equal(layer.weight, values)
