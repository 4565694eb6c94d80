"""int4's estimate of its layers' inputs, and calibration."""

import copy

import pytest
import torch
from torch import nn

from opdeck import inject_model
from opdeck.inject.quantize import calibration
from opdeck.nn import QuantizedLinear


def error(model, stock, *args):
    with torch.no_grad():
        actual, expected = model(*args), stock(*args)
    return float((actual - expected).norm() / expected.norm())


def test_the_columns_of_large_hidden_units_are_rounded_with_care(tiny):
    stock = tiny("llama").model.layers[0].mlp
    for layer in (stock.up_proj, stock.gate_proj):
        layer.weight.data[7::32] *= 10
    model, plain = inject_model(copy.deepcopy(stock), quantize="int4"), copy.deepcopy(stock)
    plain.down_proj = QuantizedLinear.from_float(stock.down_proj, 4)
    errors = [(m.down_proj.dequantize() - stock.down_proj.weight)[:, 7::32] for m in (model, plain)]
    assert errors[0].norm() < 0.2 * errors[1].norm()


def test_zero_gains_and_rows_give_finite_weights(tiny, logits):
    stock = tiny("llama")
    stock.model.layers[0].post_attention_layernorm.weight.data.zero_()
    stock.model.layers[1].mlp.up_proj.weight.data[:70] = 0
    expected = logits(stock)
    actual = logits(inject_model(stock, quantize="int4"))
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.fixture
def correlated():
    mix = torch.randn(6, 100)
    return lambda rows: torch.randn(rows, 6) @ mix + torch.randn(rows, 100) / 10


def two_layers():
    return nn.Sequential(nn.Linear(100, 70, False), nn.Linear(70, 40, False))


@pytest.mark.parametrize("budget", [1, 1 << 28], ids=["a pass a layer", "one pass"])
def test_calibration_lowers_the_error_on_new_inputs(correlated, monkeypatch, budget):
    monkeypatch.setattr(calibration, "_LEAST_BUDGET", budget)
    stock, unseen = two_layers(), correlated(50)
    plain = inject_model(copy.deepcopy(stock), quantize="int4")
    samples = (correlated(200) for _ in range(3))
    model = inject_model(copy.deepcopy(stock), quantize="int4", calibration=samples)
    assert error(model, stock, unseen) < 0.6 * error(plain, stock, unseen)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_int8_is_compensated_too(correlated):
    stock, x = two_layers(), correlated(300)
    models = [inject_model(copy.deepcopy(stock), quantize="int8", calibration=c) for c in (x, None)]
    errors = [(x @ (model[0].dequantize() - stock[0].weight).T).norm() for model in models]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("x", [torch.zeros(3, 100), torch.ones(1, 100), torch.eye(100)[:1] * 1e9])
def test_poor_samples_do_little_harm(x):
    stock = two_layers()
    model = inject_model(copy.deepcopy(stock), quantize="int4", calibration=[x])
    assert error(model, stock, torch.randn(50, 100)) < 0.25


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "roberta"])
def test_calibrating_a_transformers_model(tiny, logits, family):
    stock, ids = tiny(family, initializer_range=0.1), torch.randint(3, 99, (40, 20))
    sample = {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "t5" else {})
    errors = [
        logits(inject_model(copy.deepcopy(stock), quantize="int4", calibration=c)) - logits(stock)
        for c in ([sample], None)
    ]
    assert errors[0].norm() < errors[1].norm()


def test_padding_is_not_measured(tiny, logits):
    stock, ids = tiny("llama"), torch.randint(3, 99, (4, 20))
    mask = (torch.arange(20) < 12).expand(4, -1)
    samples = [{"input_ids": ids.where(mask, pad), "attention_mask": mask} for pad in (0, 50)]
    models = [inject_model(copy.deepcopy(stock), quantize="int4", calibration=s) for s in samples]
    assert torch.equal(*map(logits, models))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": []}, ValueError, "no sample"),
        ({"calibration": "some text"}, TypeError, "tokenizer's ids.*not str"),
        ({"calibration": [torch.ones(1, 100)], "quantize": None}, ValueError, "needs quantize"),
        ({"calibration": [torch.full((1, 100), torch.nan)]}, ValueError, "input of 0 holds a NaN"),
        ({"calibration": [torch.ones(1, 100), torch.ones(1, 3)]}, RuntimeError, "size|shape"),
    ],
)
def test_bad_calibration_changes_nothing(options, kind, message):
    model = two_layers()
    with pytest.raises(kind, match=message):
        inject_model(model, **{"quantize": "int4", **options})
    assert all(type(layer) is nn.Linear and not layer._forward_pre_hooks for layer in model)
