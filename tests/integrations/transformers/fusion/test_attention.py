"""Our attention in the place of transformers' "sdpa" and "eager"."""

import copy
from functools import partial

import pytest
import torch
from decoding import CACHE
from models import IDS
from support import operators
from torch import nn
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as capped
from transformers.models.llama import modeling_llama as llama

from opdeck import inject_model
from opdeck.inject.attention import attend_on_kernel
from opdeck.integrations.transformers.fusion.attention import swap_attention
from opdeck.integrations.transformers.fusion.attention_trial import Call, computes_attention
from opdeck.ops import decode_attention, tiled_attention
from opdeck.ops.attention.functions import has_tiled_kernel

pytestmark = pytest.mark.skipif(not has_tiled_kernel(), reason="needs the native kernel")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("family", "implementation", "operator"),
    [
        ("gpt_oss", "eager", "attention_with_sinks"),
        ("gemma2", "eager", "attention"),
        ("youtu", "sdpa", "attention"),  # its values are narrower than its keys
        ("olmo2", "eager", "attention"),
    ],
)
def test_any_model_gets_the_kernel(tiny, family, implementation, operator):
    model = tiny(family, initializer_range=0.2, attn_implementation=implementation)
    padded = {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [3]])).long()}
    expected = model(IDS, **padded).logits
    model = copy.deepcopy(inject_model(model))
    assert operator in operators(lambda: model(IDS))
    torch.testing.assert_close(model(IDS, **padded).logits, expected, rtol=1e-4, atol=1e-4)
    assert model.config._attn_implementation == implementation
    with torch.enable_grad():
        assert operator not in operators(lambda: model(IDS))


class Renamed(llama.LlamaAttention):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def test_a_subclass_gets_it(tiny):
    model = tiny("llama")
    for layer in model.model.layers:
        layer.self_attn.__class__ = Renamed
    assert "attention" in operators(lambda: inject_model(model)(IDS))


class Outside(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = llama.LlamaConfig(attn_implementation="sdpa")

    def forward(self, x):
        return ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation](self, x, x, x, None)[0]


class Comparing(Outside):
    def forward(self, x):
        name = self.config._attn_implementation
        return ALL_ATTENTION_FUNCTIONS[name](self, x, x, x, None)[0] * (name == "sdpa")


class Anonymous(Outside):
    def forward(self, x):
        return ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation](None, x, x, x, None)[0]


@pytest.mark.parametrize(
    ("kind", "is_served"), [(Outside, True), (Comparing, False), (Anonymous, False)]
)
def test_outside_code_gets_it_where_that_changes_nothing(kind, is_served):
    module, x = kind(), torch.randn(1, 2, 3, 8)
    expected = module(x)
    swap_attention(module)
    assert ("attention" in operators(lambda: module(x))) == is_served
    torch.testing.assert_close(module(x), expected)
    assert module.config._attn_implementation == "sdpa"


def test_eager_attention_still_gives_its_weights(tiny):
    stock = tiny("olmo2", attn_implementation="eager")
    model = inject_model(copy.deepcopy(stock))
    expected = stock(IDS, output_attentions=True).attentions
    actual = model(IDS, output_attentions=True).attentions
    assert {type(weights) for weights in actual} == {torch.Tensor}
    torch.testing.assert_close(actual, expected)
    model(IDS)  # the trial of the stock function comes first
    assert "aten::softmax" not in operators(lambda: model(IDS))

    x = torch.randn(1, 3, 64)
    inputs = (x, stock.model.rotary_emb(x, torch.arange(3)[None]), None)
    for use in (
        torch.clone,
        partial(torch.asarray, copy=True),
        partial(torch.as_tensor, dtype=torch.half),
    ):
        results = [use(each.model.layers[0].self_attn(*inputs)[1]) for each in (model, stock)]
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("chunk", [1, 2])
def test_padding_in_a_later_chunk_is_as_in_eager_attention(tiny, chunk):
    stock = tiny("olmo2", initializer_range=0.2, attn_implementation="eager")
    mask = (torch.arange(9) >= torch.tensor([[0], [5]])).long()

    def logits(model):
        cache = {CACHE: DynamicCache()}
        return [
            model(IDS[:, end - chunk : end], attention_mask=mask[:, :end], **cache).logits
            for end in range(chunk, 9, chunk)
        ]

    expected = logits(stock)
    torch.testing.assert_close(logits(inject_model(stock)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "options", "agrees"),
    [
        (capped, {"softcap": 9.0, "position_ids": IDS}, True),
        (llama.eager_attention_forward, {"softcap": 9.0}, False),  # it ignores each of these
        (llama.eager_attention_forward, {"s_aux": torch.ones(4)}, False),
        (llama.eager_attention_forward, {"sinks": torch.ones(1, 4, 1, 1)}, False),
    ],
)
def test_a_function_is_tried_with_the_options_of_its_call(function, options, agrees):
    assert computes_attention(Call.of(function, True, True, {"scaling": 1.0, **options})) == agrees


def test_a_token_has_the_same_bits_behind_any_mask_with_sinks():
    (query, key, value), sinks = torch.randn(3, 1, 2, 90, 16), torch.randn(2)
    in_prompt = tiled_attention(query, key, value, causal=True, window=21, sinks=sinks)[:, 49:50]
    query, seen = query[:, :, 49:50], slice(29, 50)
    assert decode_attention(query, key[:, :, seen], value[:, :, seen], sinks=sinks).equal(in_prompt)
    added = torch.full((1, 1, 1, 90), torch.finfo(torch.float32).min)
    added[..., seen] = 0
    for mask in (added, added == 0):
        assert decode_attention(query, key, value, mask, sinks=sinks).equal(in_prompt)


def test_beams_that_share_their_keys_get_the_same_bits():
    query, mask = torch.randn(4, 6, 1, 16), torch.randn(4, 1, 1, 33) > 0
    shared = torch.randn(2, 1, 3, 33, 16).expand(-1, 4, -1, -1, -1)
    results = [attend_on_kernel(query, *kv, mask, None, False) for kv in (shared, shared.clone())]
    assert results[0].equal(results[1])
