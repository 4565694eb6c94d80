import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opdeck

INDICES, WEIGHTS = torch.tensor([3, 9, 9, 0, 4, 1]), torch.linspace(1, 2, 6)
JAGGED = torch.nested.nested_tensor_from_jagged(INDICES, torch.tensor([0, 1, 6]))


@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.02), ("int4", 0.3)])
@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({}, (INDICES.view(2, 3),)),
        ({}, (JAGGED,)),
        ({}, (INDICES, torch.tensor([0, 2, 2]))),
        ({"mode": "sum"}, (INDICES.view(3, 2), None, WEIGHTS.view(3, 2))),
        ({"mode": "sum", "include_last_offset": True}, (INDICES, torch.tensor([0, 4, 6]), WEIGHTS)),
    ],
)
def test_a_bag_is_called_as_before(quantize, error, options, inputs):
    torch.manual_seed(0)
    stock = nn.EmbeddingBag(10, 32, **options)
    ours = opdeck.inject_model(copy.deepcopy(stock), quantize=quantize)
    assert ours.table.tables[0].bits == int(quantize[3]) and not list(ours.parameters())
    assert_close(ours.weight, stock.weight, rtol=0, atol=error)
    stock.weight.data = ours.weight
    assert_close(ours(*inputs), stock(*inputs))
    assert_close(pickle.loads(pickle.dumps(ours))(*inputs), stock(*inputs))


def model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.EmbeddingBag(100, 32), nn.Linear(32, 4))


def test_states_load_with_the_bag_quantized_or_in_float_as_released():
    expected = opdeck.inject_model(model(0), quantize="int8")
    released = opdeck.inject_model(model(0), quantize="int8", exclude="0")
    assert type(released[0]) is nn.EmbeddingBag
    for source in (expected, released):
        other = opdeck.inject_model(model(1), quantize="int8")
        other.load_state_dict(source.state_dict())
        assert other(INDICES[None]).equal(expected(INDICES[None]))


def test_dequantizing_gives_a_trainable_bag_with_the_same_values():
    quantized = opdeck.inject_model(model(0), quantize="int8")
    values = quantized[0].weight.clone()
    plain = opdeck.dequantize_model(quantized)
    assert type(plain[0]) is nn.EmbeddingBag and plain[0].weight.equal(values)
    assert plain.state_dict().keys() == model(0).state_dict().keys()
    plain(INDICES[None]).sum().backward()
    assert plain[0].weight.grad is not None


def test_a_bag_that_cannot_be_quantized_leaves_the_model_as_it_was():
    bags = nn.ModuleList([nn.EmbeddingBag(5, 8), nn.EmbeddingBag(5, 8)])
    bags[1].weight.data[2, 3] = torch.inf
    with pytest.raises(ValueError, match="cannot quantize 1"):
        opdeck.inject_model(bags, quantize="int8")
    assert type(bags[0]) is nn.EmbeddingBag and len(list(bags.parameters())) == 2


def test_bags_with_options_that_tables_lack_stay_in_float():
    bags = nn.ModuleList(
        nn.EmbeddingBag(5, 8, **o) for o in ({}, {"mode": "max"}, {"padding_idx": 0})
    )
    with pytest.warns(UserWarning, match="in EmbeddingBag"):
        opdeck.inject_model(bags, quantize="int8")
    assert [type(bag) is nn.EmbeddingBag for bag in bags] == [False, True, True]
