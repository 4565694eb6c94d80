"""A model that pages would get wrong is found out, and still gets what `generate` gives."""

import functools

import pytest
import torch
from batches import IN_TURN, PAGED, assert_as_generate, request, small_batcher, tokens
from decoding import CACHE
from transformers import DynamicCache, LlamaForCausalLM

from opdeck import inject_model

REQUESTS = [request(tokens(9), 3), request(tokens(2), 3, 1)]


def around(change):
    """A Llama whose pass is `change(forward, inputs)`."""

    class Changed(LlamaForCausalLM):
        @functools.wraps(LlamaForCausalLM.forward)
        def forward(self, **inputs):
            return change(super().forward, inputs)

    return Changed


def times(factor):
    def change(forward, inputs):
        scale, outputs = factor(inputs), forward(**inputs)
        outputs.logits = outputs.logits * scale
        return outputs

    return change


def masked(make):
    """`make` takes the queries' and the keys' places."""

    def change(forward, inputs):
        past, (batch, count) = inputs[CACHE].get_seq_length(), inputs["input_ids"].shape
        keys = torch.arange(past + count)
        mask = make(keys[past:, None], keys).expand(batch, 1, -1, -1)
        return forward(**inputs | {"attention_mask": mask})

    return change


def with_a_new_cache(forward, inputs):
    outputs, twin = forward(**inputs), DynamicCache()
    twin.layers = outputs[CACHE].layers
    outputs[CACHE] = twin
    return outputs


def twice(forward, inputs):
    forward(**inputs)
    return forward(**inputs)


def noting(name, note):
    def change(forward, inputs):
        setattr(inputs[CACHE], name, note(getattr(inputs[CACHE], name, None)))
        return forward(**inputs)

    return change


def by_the_batchs_reach(inputs):
    return 1.0 + 1e-3 * inputs["position_ids"].max()


CHANGES = {
    "it takes one length": times(lambda inputs: 1.0 + inputs[CACHE].get_seq_length()),
    "depend on the others in its batch": times(by_the_batchs_reach),
    "its logits on pages differ": times(lambda x: 2.0 if x[CACHE].layers[0].keys is None else 1.0),
    "its code fails on pages": times(
        lambda x: x[CACHE].layers[0].keys.numel() ** 0 if x["position_ids"].min() else 1.0
    ),
    "its mask adds to the scores": masked(
        lambda q, k: torch.where(k <= q, (k - q) / 4, -torch.inf)
    ),
    "its mask is not causal": masked(lambda q, k: (k <= q) & ((q - k < 3) | (k == 0))),
    "each step makes a new cache": with_a_new_cache,
    "is not written once in each step": twice,
    "has no row for each sequence": noting("total", lambda _: torch.zeros(3)),
    "changes in Python at each step": noting("calls", lambda calls: (calls or 0) + 1),
    "of the unknown type": noting("helper", lambda _: object()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_model_with_code_of_its_own(tiny, reason):
    model = around(CHANGES[reason])(tiny("llama", num_hidden_layers=1).config).eval()
    inject_model(model, quantize="int8")
    assert reason in small_batcher(model).path
    assert_as_generate(model, REQUESTS, path=IN_TURN)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("values that are not in its cache", lambda k, v: (k, torch.ones(v.shape))),
        ("computes on the keys or values", lambda k, v: (k * 2, v)),
    ],
)
def test_attention_to_something_else(tiny, monkeypatch, reason, change):
    update = DynamicCache.update
    monkeypatch.setattr(DynamicCache, "update", lambda *a, **k: change(*update(*a, **k)))
    model = inject_model(tiny("llama", num_hidden_layers=1), quantize="int8")
    assert reason in small_batcher(model).path


def test_attention_that_sees_later_tokens(tiny):
    model = inject_model(tiny("llama", num_hidden_layers=1, is_causal=False), quantize="int8")
    assert "is not causal" in small_batcher(model).path
    assert_as_generate(model, REQUESTS, path=IN_TURN)


def test_a_window_that_only_the_mask_has_is_found(tiny):
    kind = around(masked(lambda q, k: (k <= q) & (q - k < 3)))
    model = inject_model(kind(tiny("llama").config).eval(), quantize="int8")
    assert_as_generate(model, REQUESTS, path=PAGED)


def test_a_model_that_goes_by_its_caches_length_is_paged_until_that_counts(tiny):
    changes = {"floor_scale": 16, "attn_scale": 2.0, "no_rope_layers": [1, 0], "moe_layers": []}
    model = inject_model(tiny("llama4", **changes), quantize="int8")
    assert small_batcher(model)._longest_paged == 15
    assert_as_generate(model, [request(tokens(10), 9), request(tokens(18), 2)], path=PAGED)
