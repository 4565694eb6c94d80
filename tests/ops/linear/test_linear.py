import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from models import error
from safetensors.torch import load_file
from support import native_only
from torch import nn
from torch.testing import assert_close

from opdeck.nn import QuantizedLinear
from opdeck.ops import fake_quantize, pack_weight, quantized_linear

uses_native_kernel = native_only("linear")
each_width = pytest.mark.parametrize("bits", [8, 4])


@given(
    rows=st.integers(0, 60),
    out_features=st.integers(1, 100),
    in_features=st.integers(1, 300),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([None, 7, 32, 48, 64, 1000]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_shape_against_float64(rows, out_features, in_features, bits, group_size, dtype):
    torch.manual_seed(in_features)
    weight = pack_weight(torch.randn(out_features, in_features), bits, group_size)
    x, bias = torch.randn(rows, in_features, dtype=dtype), torch.randn(out_features, dtype=dtype)
    rounded = [fake_quantize(part.float(), 8, 32) for part in x.split(weight.group_size, -1)]
    expected = F.linear(
        torch.cat(rounded, -1).double(), weight.dequantize().double(), bias.double()
    )
    actual = quantized_linear(x, weight, bias)
    assert actual.dtype == dtype
    assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_many_rows_of_a_wide_layer():
    weight, x = pack_weight(torch.randn(70, 5000)), torch.randn(130, 5000)
    expected = F.linear(fake_quantize(x, 8, 32), weight.dequantize())
    assert error(quantized_linear(x, weight), expected) < 1e-5


@pytest.mark.parametrize("group_size", [None, 48])
def test_int8_weights_are_the_quantizers(group_size):
    weight = torch.randn(37, 100)
    expected = fake_quantize(weight, 8, group_size)
    assert torch.equal(pack_weight(weight, 8, group_size).dequantize(), expected)


def test_the_int4_search_beats_plain_rounding():
    weight = torch.randn(64, 1000)
    plain = min(error(fake_quantize(weight, 4, 32, symmetric=s), weight) for s in (True, False))
    assert error(pack_weight(weight, 4).dequantize(), weight) < 0.95 * plain


@each_width
def test_constant_and_tiny_weights(bits):
    weight = torch.tensor([[0.0], [2.0], [-0.5]]).repeat(1, 64)
    assert_close(pack_weight(weight, bits).dequantize(), weight)
    tiny = torch.randn(16, 64) * 1e-12
    assert error(pack_weight(tiny, bits).dequantize(), tiny) < 0.1


@pytest.mark.parametrize(("bits", "limit", "share"), [(8, 0.02, 0.27), (4, 0.1, 0.17)])
def test_from_float(bits, limit, share):
    linear = nn.Linear(512, 128)
    before = copy.deepcopy(linear.state_dict())
    layer = QuantizedLinear.from_float(linear, bits)
    x = torch.randn(2, 3, 512)
    assert error(layer(x), linear(x).detach()) < limit
    assert sum(t.nbytes for t in layer.state_dict().values()) < share * linear.weight.nbytes
    assert_close(linear.state_dict(), before)
    for copied in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(copied(x), layer(x))


def test_dtype_changes_and_autocast_leave_the_codes_alone():
    layer = QuantizedLinear.from_float(nn.Linear(64, 8))
    x, values = torch.randn(2, 64), layer.dequantize()
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    layer.half()
    assert layer(x.half()).dtype == layer.weight.dtype == torch.float16
    assert torch.equal(layer.dequantize(torch.float32), values)


def test_the_weight_can_be_read_and_not_written():
    layer = QuantizedLinear.from_float(nn.Linear(64, 8))
    x = torch.randn(2, 64)
    assert torch.equal(F.linear(x, layer.weight, layer.bias), layer(x))
    for write in (lambda: layer.weight.zero_(), lambda: layer.weight.data.mul_(2)):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            write()


def test_gradients_reach_the_input_and_the_bias():
    layer = QuantizedLinear.from_float(nn.Linear(64, 8)).requires_grad_()
    x, grad = torch.randn(2, 3, 64, requires_grad=True), torch.randn(2, 3, 8)
    layer(x).backward(grad)
    assert_close((x.grad, layer.bias.grad), (grad @ layer.dequantize(), grad.sum((0, 1))))


@each_width
def test_a_version_1_state_dict_loads(bits):
    stored = load_file(Path(__file__).with_name("quantized-linear-v1.safetensors"))
    layer = QuantizedLinear(40, 18, bits=bits)
    layer.load_state_dict({name: stored[f"int{bits}.{name}"] for name in layer.state_dict()})
    assert torch.equal(layer.dequantize(), stored[f"int{bits}.values"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["format"][0].fill_(3), "format version 3"),
        (lambda s: s["format"][2].fill_(63), "stored as"),
        (lambda s: s.pop("format"), "'format' tensor is missing"),
        (lambda s: s.update(packed=s["packed"].float()), "packed is torch.float32"),
        (lambda s: s.update(bias=s["bias"][:3]), "bias is"),
    ],
)
def test_a_mismatched_state_dict_changes_nothing(change, message):
    layer, other = (QuantizedLinear.from_float(nn.Linear(64, 8)) for _ in range(2))
    before, state = copy.deepcopy(layer.state_dict()), other.state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert_close(layer.state_dict(), before)


def test_bad_arguments_name_the_cause():
    layer = QuantizedLinear.from_float(nn.Linear(64, 8))
    with pytest.raises(RuntimeError, match="x must end in 64 features"):
        layer(torch.ones(2, 63))
    with pytest.raises(RuntimeError, match="weight must have shape"):
        torch.ops.opdeck.quantized_linear(torch.ones(64), layer.packed, None, 17, 64, 8, 64)
    with pytest.raises(RuntimeError, match="index 8 at position 1"):
        torch.ops.opdeck.weight_rows(
            layer.packed, torch.tensor([0, 8]), torch.float32, 8, 64, 8, 64
        )
    with pytest.raises(ValueError, match="bits must be 4 or 8"):
        QuantizedLinear.from_float(nn.Linear(4, 4), 2)
    with pytest.raises(ValueError, match="NaN"):
        pack_weight(torch.full((4, 4), torch.nan))
    with pytest.raises(TypeError, match="not Conv1d"):
        QuantizedLinear.from_float(nn.Conv1d(4, 4, 1))
