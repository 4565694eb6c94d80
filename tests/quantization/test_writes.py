"""A write to what a quantized module hands out takes effect or raises."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from opdeck import inject_model
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.quantization.weight import repacked

SHAPE = (10, 32)
VALUES = torch.linspace(-1, 1, 320).view(SHAPE)
EACH_ROW = torch.arange(10)[:, None]

WRITES = {
    "zeros_": lambda m: nn.init.zeros_(m.weight),
    "orthogonal_": lambda m: nn.init.orthogonal_(m.weight, gain=2),
    "reset_parameters": lambda m: m.reset_parameters(),
    "data =": lambda m: setattr(m.weight, "data", VALUES.clone()),
    "data.copy_": lambda m: m.weight.data.copy_(VALUES),
    "data.mul_": lambda m: m.weight.data.mul_(2),
    "a row": lambda m: m.weight.__setitem__(3, 0),
    "some rows": lambda m: m.weight.__setitem__(torch.tensor([1, 4]), VALUES[:2]),
    "a row from another": lambda m: m.weight[0].copy_(m.weight[1]),
    "a column": lambda m: m.weight.T[5].fill_(1),
    "a chunk": lambda m: m.weight.chunk(2)[1].neg_(),
    "an unsafe chunk": lambda m: m.weight.unsafe_chunk(2)[1].zero_(),
    "a cast that is none": lambda m: m.weight.float().cpu().contiguous().zero_(),
    "out=": lambda m: torch.neg(VALUES, out=m.weight),
    "foreach": lambda m: torch._foreach_copy_([m.weight], [VALUES]),
    "apply_": lambda m: m.weight.detach().apply_(abs),
}
each_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


def quantized_bag():
    return inject_model(nn.EmbeddingBag(*SHAPE), quantize="int8")


@each_write
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_bag_takes_effect(write, mode):
    bag = quantized_bag()
    stock = nn.EmbeddingBag.from_pretrained(bag.weight.clone())
    for module in (bag, stock):
        torch.manual_seed(1)
        with mode():
            write(module)
    assert_close(bag(EACH_ROW), stock(EACH_ROW), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda m: m.weight.data.add_(VALUES * 1e-5), "round this change away"),
        (lambda m: m.weight.copy_(VALUES / 0), "NaN"),
        (lambda m: m.weight.t_(), "another shape"),
        (lambda m: m.weight.set_(VALUES), "other memory"),
        (lambda m: m.weight.numpy().fill(0), "read-only"),
        (lambda m: setattr(m.weight, "data", VALUES[0]), "data of shape"),
        (lambda m: setattr(m, "weight", VALUES), "cannot be replaced"),
        (lambda m: setattr(m, "weight", nn.Parameter(VALUES)), "cannot be replaced"),
    ],
)
def test_a_write_that_a_bag_cannot_keep_raises(write, reason):
    before = (bag := quantized_bag())(EACH_ROW)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=reason):
        write(bag)
    assert torch.equal(bag(EACH_ROW), before)


def test_writes_through_two_copies_both_count_and_leave_other_rows_alone():
    expected = (bag := quantized_bag())(EACH_ROW)
    first, second = bag.weight, bag.weight
    first[0] = second[1] = expected[:2] = 0
    assert torch.equal(bag(EACH_ROW), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("rows", [slice(None), slice(2, 6)])
def test_a_layer_that_is_made_from_a_bags_weight_can_be_cast(dtype, rows):
    before = (bag := quantized_bag())(EACH_ROW)
    layer = nn.Embedding.from_pretrained(bag.weight[rows]).to(dtype)
    assert layer.weight.dtype == dtype
    assert_close(layer(torch.arange(4)), before[rows][:4].to(dtype))
    assert torch.equal(bag(EACH_ROW), before)
    layer.weight[0] = before[rows][0] = 0
    assert torch.equal(bag(EACH_ROW), before)


def test_a_move_to_the_same_place_writes_nothing_back():
    layer = nn.Embedding.from_pretrained((bag := quantized_bag()).weight)
    nn.init.zeros_(bag.weight)
    layer.cpu()
    assert not bag(EACH_ROW).any()


def test_a_bags_weight_is_copied_and_saved_as_a_plain_tensor():
    before = (bag := quantized_bag())(EACH_ROW)
    torch.save(weight := bag.weight, file := io.BytesIO())
    for twin in (
        weight.clone(),
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.torch.load(safetensors.torch.save({"w": weight}))["w"],
    ):
        assert type(twin) in (torch.Tensor, nn.Parameter) and torch.equal(twin, weight)
        twin.zero_()
    assert torch.equal(bag(EACH_ROW), before)


@each_write
def test_a_write_to_a_linear_layer_takes_effect_or_raises(write):
    layer = QuantizedLinear.from_float(stock := nn.Linear(*reversed(SHAPE)))
    stock.weight.data = layer.dequantize()
    with torch.no_grad():
        try:
            write(layer)
        except RuntimeError as error:
            assert "a quantized weight cannot be" in str(error)
        else:
            write(stock)
    assert_close(layer.dequantize(), stock.weight, rtol=0, atol=0.005)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("packing", ["tiles", "planes", "rows"])
def test_a_write_to_the_state_dict_reaches_every_packing(packing, bits):
    layer, other = (QuantizedLinear.from_float(nn.Linear(64, 32), bits) for _ in range(2))
    layer.weight = nn.Parameter(repacked(layer.weight, torch.device("cpu"), packing))
    state = layer.state_dict()
    for key, values in other.state_dict().items():
        state[key].copy_(values)
    assert layer.weight.packing == packing and torch.equal(layer.dequantize(), other.dequantize())

    layer.packed[1:].zero_()  # a tile has 16 rows
    assert not layer.dequantize()[16:].any()
    assert torch.equal(layer.dequantize()[:16], other.dequantize()[:16])
    other.load_state_dict(layer.state_dict(), assign=True)
    assert type(other.packed) is torch.Tensor


def test_a_weight_that_is_added_to_a_state_dict_is_not_passed_over():
    layer = QuantizedLinear.from_float(nn.Linear(*reversed(SHAPE)))
    with pytest.raises(RuntimeError, match="weight is there too"):
        layer.load_state_dict({**layer.state_dict(), "weight": VALUES})


def test_a_clone_takes_new_data_unrounded():
    clone = QuantizedWeight.from_float(torch.randn(SHAPE), 4).clone()
    clone.data = VALUES
    assert torch.equal(clone, VALUES)


def test_a_weight_has_no_memory_to_export():
    with pytest.raises(BufferError, match="dequantize"):
        torch.from_dlpack(QuantizedWeight.from_float(VALUES))


def test_compiled_code_reads_a_bags_weight():
    bag = quantized_bag()
    score = torch.compile(lambda x: x @ bag.weight.T, backend="eager")
    assert_close(score(VALUES), VALUES @ bag(EACH_ROW).T)
