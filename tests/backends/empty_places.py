"""A lazy device's step has a cache of fixed size, whose empty places no model's code may see."""

import copy

import torch
from decoding import CACHE, GRAPH, generate, scaled
from models import error

import opdeck
from opdeck.inject import execution_path

# The sum changes the logits too little for a comparison with the model's own step to show it.
FACTORS = {
    "the mask's sum": (lambda i, _: 1 + i["attention_mask"].sum() / 9999, "applies sum"),
    "a view's mean": (lambda i, _: 1 + i[CACHE].layers[0].keys[0, 1].mean() / 9, "applies mean"),
    "a view's size": (lambda i, _: 1 + (i[CACHE].layers[0].keys[0].shape[1] > 30) / 99, GRAPH),
}


def assert_unseen(tiny, device, name):
    factor, path = FACTORS[name]
    config = tiny("llama", num_hidden_layers=1, initializer_range=0.2).config
    stock = scaled(after=factor)(config).eval()
    model = opdeck.inject_model(copy.deepcopy(stock)).to(device)
    actual, expected = generate(model, tokens=12), generate(stock, tokens=12)
    assert path in execution_path(model), execution_path(model)
    assert error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits)) < 1e-5
