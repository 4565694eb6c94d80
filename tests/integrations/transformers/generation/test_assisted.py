"""Prompt lookup and assistants on graphs give what transformers' loop gives on the same models."""

import copy
from unittest import mock

import pytest
import torch
from decoding import GRAPH, counting_captures, generate, stock_generate
from searching import assert_same_search, counting_replays
from support import native_only
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.generation import AssistedCandidateGenerator

from opdeck import inject_model
from opdeck.inject import execution_path
from opdeck.integrations.transformers.generation.kv_cache import KVCache

uses_native_kernels = native_only("attention", "linear", "replay")
IDS = torch.tensor([[0, 21, 22, 23, 24, 21, 22, 25, 21]])
# With few tokens to choose from, some candidates are right and some are not.
FEW = {"suppress_tokens": [token for token in range(99) if not 21 <= token <= 24]}


def drafting_family():
    """One with a window, unless that fails in stock on two steps without a crop, as in 5.17."""
    layer, token = DynamicSlidingWindowLayer(2), torch.ones(1, 1, 1, 1)
    layer.activate_past_recording()
    keys, _ = [layer.update(token, token) for _ in range(3)][-1]
    return "mistral" if keys.shape[2] == 2 else "llama"


def pair(tiny, family, **drafting):
    """A model, and a rougher copy of it as its assistant."""
    stock = tiny(family, initializer_range=0.2)
    assistant = inject_model(copy.deepcopy(stock), quantize="int4")
    settings = {"num_assistant_tokens": 3, "assistant_confidence_threshold": 0.0}
    assistant.generation_config.update(**settings | drafting)
    return inject_model(stock, quantize="int8"), assistant


def on_its_own_steps(assistant):
    twin = copy.copy(assistant)
    twin.generate = stock_generate(twin)
    return {"assistant_model": twin}


class Collector(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append(None)


@pytest.mark.parametrize(("family", "quantize"), [("llama", None), ("mistral", "int8")])
def test_prompt_lookup(tiny, family, quantize):
    model = inject_model(tiny(family, initializer_range=0.2), quantize=quantize)
    options = {"prompt_lookup_num_tokens": 2, **FEW}
    ours, theirs = Collector(), Collector()
    assert_same_search(model, IDS, 40, streamer=ours, stock_options={"streamer": theirs}, **options)
    assert ours == theirs and {len(tokens[0]) for tokens in ours[1:-1]} == {1, 2, 3}
    assert_same_search(model, IDS, 40, do_sample=True, **options)
    with counting_replays() as replays:
        generate(model, IDS, 40, **options)
    assert replays.call_count >= len(ours) - 5  # but for the first round, and rare sizes


def test_an_assistant(tiny):
    model, assistant = pair(tiny, drafting_family())
    options = {"assistant_model": assistant, "stock_options": on_its_own_steps(assistant)}
    assert_same_search(model, IDS, 40, **options)
    assert_same_search(model, IDS, 40, do_sample=True, **options)
    assert execution_path(assistant) == GRAPH


def test_drafts_that_vary_in_length(tiny):
    drafting = {"num_assistant_tokens_schedule": "heuristic_transient", "num_assistant_tokens": 31}
    model, assistant = pair(tiny, drafting_family(), **drafting)
    options = {"assistant_model": assistant, "stock_options": on_its_own_steps(assistant)}
    assert_same_search(model, IDS, 70, path="", suppress_tokens=list(range(98)), **options)
    assistant.generation_config.assistant_confidence_threshold = 0.3
    options["stock_options"] = on_its_own_steps(assistant)
    assert_same_search(model, IDS, 20, **options)


def test_an_assistants_cache_stays_in_its_graph_beside_a_stock_model(tiny):
    stock = tiny("llama", initializer_range=0.2)
    assistant = inject_model(copy.deepcopy(stock))  # its drafts are right, so it resumes with two
    assistant.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0.0)

    def drafts_of(assistant_model):
        drafts, draw = [], AssistedCandidateGenerator.get_candidates

        def noting(*args):
            drafts.append(draw(*args))
            return drafts[-1]

        with mock.patch.object(AssistedCandidateGenerator, "get_candidates", noting):
            generate(stock, IDS, 20, assistant_model=assistant_model)
        return drafts

    drafts_of(assistant)
    with (
        mock.patch.object(KVCache, "fill", autospec=True, side_effect=KVCache.fill) as fills,
        counting_captures() as captures,
    ):
        drafts = drafts_of(assistant)
    assert (fills.call_count, captures.call_count) == (1, 0)
    torch.testing.assert_close(drafts, drafts_of(**on_its_own_steps(assistant)), rtol=0, atol=0)


def test_an_assistant_that_changes_between_rounds(tiny):
    model, assistant = pair(tiny, "llama")
    attention = assistant.model.layers[0].self_attn

    def change(ids, scores):
        attention.scaling = 0.25 if ids.shape[1] < 25 else 3.0
        return torch.tensor([False])

    streams = Collector(), Collector()
    sides = {"assistant_model": assistant}, {"stock_loop": True, **on_its_own_steps(assistant)}
    for stream, options in zip(streams, sides, strict=True):
        attention.scaling = 0.25
        generate(model, IDS, 30, streamer=stream, stopping_criteria=[change], **options)
    assert streams[0] == streams[1]


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_encoder_decoders(tiny, family):
    stock = tiny(family)
    assistant = inject_model(copy.deepcopy(stock), quantize="int4")
    assistant.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0.0)
    model = inject_model(stock, quantize="int8")
    options = {"assistant_model": assistant, "stock_options": on_its_own_steps(assistant)}
    assert_same_search(model, IDS, 24, **options)


def test_state_that_cannot_be_cut_back_is_left_to_the_model(tiny):
    model = inject_model(tiny("mamba2"), quantize="int8")
    options = {"prompt_lookup_num_tokens": 2, **FEW}
    try:
        generate(model, IDS, stock_loop=True, **options)
    except ValueError as error:  # as under transformers 5.17
        with pytest.raises(ValueError, match=str(error)[:30]):
            generate(model, IDS, **options)
    else:
        assert_same_search(model, IDS, path="cannot be cropped", **options)


def test_what_stock_refuses_is_refused(tiny):
    model, assistant = pair(tiny, "llama")
    with pytest.raises(ValueError, match="batch_size = 1"):
        generate(model, IDS.repeat(2, 1), assistant_model=assistant)
    with pytest.raises(ValueError, match="different tokenizers"):
        generate(model, IDS, assistant_model=tiny("llama", vocab_size=50))
