"""However a model's Python learns its position, no graph replays what it decided at another."""

import math

import pytest
import torch
import transformers as hf
from decoding import CACHE, GRAPH, IDS, assert_as_stock_loop, counting_captures, scaled
from support import native_only
from transformers.models.llama.modeling_llama import LlamaAttention

from opdeck import inject_model

uses_native_kernels = native_only("attention", "linear", "replay")
OWN = "the model's own steps"
TABLE = torch.linspace(1, 2, 30)[None]


def injected(tiny, kind, family="llama"):
    config = tiny(family, num_hidden_layers=1, initializer_range=0.2).config
    return inject_model(kind(config).eval(), quantize="int8")


# Each gives the number of tokens with the step's own, as a number or as a tensor.
CHANNELS = {
    "a tensor": lambda inputs: inputs["position_ids"].max() + 1,
    "the cache's length": lambda inputs: inputs[CACHE].get_seq_length() + 1,
    "the mask's shape": lambda inputs: inputs["attention_mask"].size(1),
    "the keys' shape": lambda inputs: inputs[CACHE].layers[0].keys.shape[-2] + 1,
    "the sizes for a mask": lambda inputs: inputs[CACHE].get_mask_sizes(1, 0)[0],
}
# What each makes of that number, the path at the end of 20 tokens, and how many captures it takes.
RULES = {
    "a window": (lambda length: 2.0 if length > 14 else 1.0, GRAPH, 2),
    "a chunk": (lambda length: 2.0 if length % 7 == 0 else 1.0, GRAPH, 1),
    "a scale": (lambda length: math.log(length), "a new value from the position at each step", 2),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("channel", CHANNELS)
def test_a_decision_by_the_position(tiny, channel, rule):
    find, (decide, path, count) = CHANNELS[channel], RULES[rule]
    model = injected(tiny, scaled(lambda inputs: decide(find(inputs))))
    with counting_captures() as captures:
        assert_as_stock_loop(model, tokens=20, path=path)
    assert captures.call_count == count


def test_a_later_call_finds_the_graph_for_each_side_of_a_switch(tiny):
    model = injected(
        tiny, scaled(lambda inputs: RULES["a window"][0](CHANNELS["a tensor"](inputs)))
    )
    assert_as_stock_loop(model, tokens=20)
    with counting_captures() as captures:
        assert_as_stock_loop(model, tokens=20)
        assert_as_stock_loop(model, IDS.repeat(1, 3))
    assert captures.call_count == 0


def keys(inputs):
    return inputs[CACHE].layers[0].keys


@pytest.mark.parametrize(
    ("factor", "path"),
    [
        (lambda i, o: 2.0 if keys(i).shape[2] % 7 == 0 else 1.0, GRAPH),
        (lambda i, o: 1.0 if i["attention_mask"].all() else 2.0, GRAPH),
        (lambda i, o: 2.0 if (i["input_ids"] % 7 == 0).any() else 1.0, ""),
        (lambda i, o: torch.arange(n := i[CACHE].get_seq_length(), n + 1), GRAPH),
        (lambda i, o: TABLE[..., (n := i[CACHE].get_seq_length()) : n + 1], GRAPH),
        (lambda i, o: i["position_ids"].add_(1)[..., None], "changes its position_ids in place"),
        (lambda i, o: i["attention_mask"].long().cumsum(1)[:, -1:, None], "applies cumsum"),
        (lambda i, o: sum(1 for _ in range(keys(i).shape[2] // 9)), GRAPH),
        (lambda i, o: 2.0 if i["position_ids"].max().item() > 13 else 1.0, "a new value from"),
        (lambda i, o: 1.0 + (keys(i).sum() > 99), "applies sum to its whole cache or mask"),
        (lambda i, o: 1.0 + keys(i)[:, :1, -1:, 0].sign() / 9, "to its whole cache or mask"),
        (lambda i, o: 1.0 + (i["attention_mask"].sum() > 999), "to its whole cache or mask"),
        (lambda i, o: 2.0 if o.logits[0, 0, 5] > 0 else 1.0, "a tensor's values on the host"),
        (lambda i, o: i["position_ids"].tolist()[0][0] // 9 + 1, "with tolist()"),
    ],
)
def test_other_ways_to_depend_on_it(tiny, factor, path):
    assert_as_stock_loop(injected(tiny, scaled(after=factor)), tokens=18, path=path)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(
    ("factor", "path"),
    [
        (lambda keys: 2.0 if keys.shape[2] % 7 == 0 else 1.0, GRAPH),
        (lambda keys: keys.mean(), "<lambda> applies mean to its whole cache"),
        (lambda keys: (keys[0, 0].T @ keys[0, 0])[0, 0], "to its whole cache"),
    ],
)
def test_code_under_the_batch_invariant_mode(tiny, quantize, factor, path):
    class Gated(LlamaAttention):
        def forward(self, *args, **kwargs):
            output, weights = super().forward(*args, **kwargs)
            return output.sigmoid() * factor(kwargs[CACHE].layers[0].keys), weights

    model = tiny("llama", num_hidden_layers=1)
    model.model.layers[0].self_attn.__class__ = Gated
    assert_as_stock_loop(inject_model(model, quantize=quantize), tokens=18, path=path)


def past(inputs):
    return inputs[CACHE].get_seq_length()


@pytest.mark.parametrize(
    ("factor", "path"),
    [
        (lambda i: {13: 2.0}.get(past(i), 1.0), "a new value from"),
        (lambda i: 3 / past(i), "a new value from"),
        (lambda i: len(str(past(i))), "a new value from"),
        (lambda i: 2.0 if isinstance(past(i), int) and past(i) > 9 else 1.0, GRAPH),
        (lambda i: (1 + past(i) + torch.arange(1)) * (torch.arange(1) - past(i)), GRAPH),
        (lambda i: len(str(i["position_ids"])), "on the host, as text"),
        (lambda i: 2.0 if 1 < keys(i).nbytes % 7 < 5 else 1.0, "uses the layout"),
        (lambda i: torch.ones(1).expand_as(i["attention_mask"]).sum(), "uses the layout"),
    ],
)
def test_what_a_number_does_and_a_tensor_does_not(tiny, factor, path):
    assert_as_stock_loop(injected(tiny, scaled(factor)), tokens=16, path=path)


def test_a_write_to_a_slice_at_the_position(tiny):
    def factor(inputs):
        table, past = torch.ones(30), inputs[CACHE].get_seq_length()
        table[past : past + 1].mul_(2)
        return table[15]

    assert_as_stock_loop(injected(tiny, scaled(factor)), path="writes to a slice that moves")


def test_the_size_of_a_window_stops_growing(tiny):
    kind = scaled(lambda inputs: keys(inputs).shape[2], base=hf.MistralForCausalLM)
    assert_as_stock_loop(injected(tiny, kind, "mistral"), tokens=30)


def test_a_counter_on_the_cache(tiny):
    def count(inputs):
        cache = inputs[CACHE]
        cache.steps = getattr(cache, "steps", 0) + 1
        return 2.0 if cache.steps > 7 else 1.0

    assert_as_stock_loop(injected(tiny, scaled(count)), path=OWN)


class Restarting(hf.LlamaForCausalLM):
    """It counts positions from each chunk's start, and takes one more argument for a while."""

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
        inputs["position_ids"] = inputs["position_ids"] % 5 + inputs[CACHE].get_seq_length() // 9
        if input_ids.shape[1] == 12:
            inputs["inputs_embeds"] = -self.model.embed_tokens(inputs.pop("input_ids"))
        return inputs


class Striding(hf.LlamaForCausalLM):
    """It moves on by a number of positions that it takes from the logits."""

    def _update_model_kwargs_for_generation(self, outputs, kwargs, **more):
        kwargs = super()._update_model_kwargs_for_generation(outputs, kwargs, **more)
        kwargs["position_ids"] = kwargs["position_ids"] + outputs.logits[:, -1:].argmax(-1) % 3
        return kwargs


class Switching(hf.LlamaForCausalLM):
    """It changes a setting of its own on the way."""

    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        self.model.layers[0].self_attn.scaling = 9.0 if input_ids.shape[1] > 13 else 0.25
        return super().prepare_inputs_for_generation(input_ids, **kwargs)


def test_code_between_the_steps_that_changes_the_model(tiny):
    assert_as_stock_loop(injected(tiny, Switching), tokens=14, path="it changed while decoding")


@pytest.mark.parametrize("kind", [Restarting, Striding])
def test_a_models_own_code_between_the_steps(tiny, kind):
    with counting_captures() as captures:
        assert_as_stock_loop(injected(tiny, kind), tokens=16)
    assert captures.call_count == 1
