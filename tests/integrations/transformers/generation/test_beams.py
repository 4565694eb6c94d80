"""Beam search on graphs gives what transformers' loop gives on the same model."""

from unittest import mock

import pytest
import torch
import transformers as hf
from decoding import CACHE, GRAPH, IDS, generate, prompt
from hypothesis import given, settings
from hypothesis import strategies as st
from searching import assert_same_search, counting_replays, state_of
from support import native_only

from opdeck import inject_model
from opdeck.inject import execution_path
from opdeck.integrations.transformers.generation.callbacks import fast_processor

uses_native_kernels = native_only("attention", "linear", "replay")
ENDS = {"min_new_tokens": 3, "eos_token_id": [5, 17, 40, 77]}
LONG = torch.randint(3, 99, (2, 150), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model(tiny):
    return inject_model(tiny("llama", initializer_range=0.2), quantize="int8")


def test_settings(model):
    for options in (
        {},
        {"do_sample": True, "temperature": 1.5, "top_p": 0.9},
        {"num_return_sequences": 3, "length_penalty": 2.0, **ENDS},
        {"early_stopping": True, **ENDS},
        {"early_stopping": "never", "length_penalty": -1.0, **ENDS},
        {"no_repeat_ngram_size": 2, "forced_eos_token_id": 7, "begin_suppress_tokens": [9]},
        {"logits_processor": [lambda ids, scores: scores.round_()]},  # ties
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 7 == 0]},
    ):
        assert_same_search(model, num_beams=3, **options)


def test_each_step_is_a_replay(model):
    generate(model, num_beams=3)
    with counting_replays() as replays:
        generate(model, num_beams=3)
    assert replays.call_count == 11


@pytest.mark.parametrize("family", ["mistral", "mamba2"])
def test_windows_and_recurrent_state_move_as_the_cache_grows(tiny, family):
    model = inject_model(tiny(family, initializer_range=0.2), quantize="int8")
    assert_same_search(model, tokens=100 if family == "mistral" else 12, num_beams=4)


def test_beams_that_cannot_branch_take_the_models_own_steps(model):
    options = {"num_beams": 2, "prefix_allowed_tokens_fn": lambda row, ids: [len(ids)]}
    assert_same_search(model, path="its beams had no common origin yet", **options)


@pytest.mark.parametrize("rows", [1, 2])
def test_an_encoders_keys_are_computed_once_for_each_input(tiny, rows):
    model = inject_model(tiny("t5"), quantize="int8")
    attention = model.decoder.block[0].layer[1].EncDecAttention
    options = {"num_beams": 3, "forced_bos_token_id": 4}
    assert_same_search(model, LONG[:rows], **options)
    for stock_loop in (True, False):
        with torch.profiler.profile(record_shapes=True) as profile:
            output = generate(model, LONG[:rows], 1, stock_loop=stock_loop, **options)
        shapes = [shape for event in profile.events() for shape in event.input_shapes]
        assert ([3 * rows, 150, 4, 16] in shapes) == stock_loop  # a projection, cut into heads
        assert output[CACHE].cross_attention_cache.layers[0].keys.is_contiguous()

    seen = []
    attention.k.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    generate(model, LONG[:rows], 2, **options)
    assert seen == [3 * rows]


def test_a_float_encoder_decoder(tiny):
    assert_same_search(inject_model(tiny("t5")), IDS[1:], num_beams=3)


def test_whispers_long_form_with_timestamps_and_a_fallback(tiny):
    model = inject_model(tiny("whisper", init_std=0.2), quantize="int8")
    model.generation_config.no_timestamps_token_id = 80
    features = torch.randn(1, 8, 70, generator=torch.Generator().manual_seed(0))
    options = {"num_beams": 3, "return_timestamps": True, "max_new_tokens": 12}
    options |= {"temperature": (0.0, 0.5), "logprob_threshold": -1.0}
    texts = []
    for method in (model.generate, type(model).generate.__get__(model)):
        torch.manual_seed(0)
        texts.append(method(features, **options))
    assert execution_path(model) == GRAPH
    assert torch.equal(*texts)


def test_a_callback_may_change_the_callers_cache(model):
    results = []
    for stock_loop in (False, True):
        cache = hf.DynamicCache(config=model.config)

        def edit(ids, scores, cache=cache):
            if ids.shape[1] == 12:
                cache.layers[0].values[1].mul_(-3)
            return torch.zeros(len(ids), dtype=torch.bool)

        options = {CACHE: cache, "stopping_criteria": [edit], "stock_loop": stock_loop}
        results.append((generate(model, num_beams=2, **options).scores, state_of(cache)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(hf.GenerationMixin, "_update_finished_beams"), (hf.DynamicLayer, "reorder_cache")],
)
def test_a_replaced_part_runs_as_often_as_in_stock(model, owner, name):
    stock, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(name)
        return stock(*args, **kwargs)

    with mock.patch.object(owner, name, counted):
        assert_same_search(model, num_beams=2, path=f"transformers' loop, for a replaced {name}")
    assert len(calls) == 2 * 12 * (2 if owner is hf.DynamicLayer else 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"streamer": hf.TextStreamer(None)}, "streamer"), ({"low_memory": True}, "low_memory")],
)
def test_what_stock_refuses_is_refused(model, options, message):
    generate(model)
    with pytest.raises(ValueError, match=message):
        model.generate(**prompt(model), num_beams=2, max_new_tokens=3, **options)
    assert execution_path(model) != GRAPH


@settings(max_examples=30)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=24), st.integers(1, 4))
def test_repeats_are_banned_as_by_stock(tokens, size):
    ids, scores = torch.tensor([tokens, tokens[::-1]]), torch.arange(8.0).view(2, 4)
    stock = hf.NoRepeatNGramLogitsProcessor(size)
    assert torch.equal(fast_processor(stock, scores)(ids, scores), stock(ids, scores))
    assert scores.isfinite().all()
