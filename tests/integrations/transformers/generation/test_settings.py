"""The lean loop and transformers' own give the same tokens, whatever `generate` is asked."""

import copy

import pytest
import torch
import transformers as hf
from decoding import CACHE, GRAPH, IDS, assert_as_stock_loop, assert_identical, generate, prompt
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from opdeck import inject_model
from opdeck.inject import execution_path
from opdeck.inject.decode.sampling import draw
from opdeck.integrations.transformers.generation.callbacks import fast_processor


@pytest.fixture
def model(tiny):
    return inject_model(tiny("llama", initializer_range=0.2), quantize="int8")


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7},
        {"do_sample": True, "top_k": 5},
        {"do_sample": True, "top_k": 0, "top_p": 0.6},
        {"do_sample": True, "min_p": 0.2, "num_return_sequences": 3},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
        {"suppress_tokens": list(range(20, 90)), "bad_words_ids": [[5]]},
        {"min_new_tokens": 3, "eos_token_id": list(range(0, 99, 4))},
        {"min_new_tokens": None, "min_length": 10, "eos_token_id": list(range(0, 99, 3))},
        {"forced_eos_token_id": 7},
        {"prefix_allowed_tokens_fn": lambda row, ids: [4 + row, len(ids)]},
        {"attention_mask": torch.tensor([[1, 0, 1, 0, 1, 1], [0, 1, 1, 1, 1, 1]])},
        {"position_ids": torch.arange(3, 9).expand(2, -1)},
    ],
    ids=lambda options: "-".join(options),
)
def test_common_settings(model, options):
    assert_as_stock_loop(model, **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_cache": False}, "use_cache=False"),
        ({"cache_implementation": "static", "disable_compile": True}, "cache_implementation"),
        ({"num_beams": 2, "use_cache": False}, "use_cache=False"),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
    ids=str,
)
def test_other_settings_take_the_stock_loop(model, options, reason):
    assert_as_stock_loop(model, IDS[1:], path=f"transformers' loop, for {reason}", **options)


def test_assisted_decoding_gives_the_same_text(model, tiny):
    assistant = inject_model(tiny("llama", num_hidden_layers=1), quantize="int4")
    plain = generate(model, IDS[1:], 30).sequences
    assert torch.equal(generate(model, IDS[1:], 30, assistant_model=assistant).sequences, plain)


def test_attentions_are_given(tiny):
    model = inject_model(tiny("gemma2", attn_implementation="eager"), quantize="int8")
    assert_as_stock_loop(model)
    output = assert_as_stock_loop(model, output_attentions=True, path="output_attentions")
    assert output.attentions[-1][1].shape == (2, 4, 1, 17)


def test_a_sequence_that_ends_is_padded(model):
    stop = int(generate(model).sequences[0, 8])
    output = assert_as_stock_loop(model, min_new_tokens=0, eos_token_id=stop)
    assert output.sequences[0, 9:].tolist() == [0] * 9


def test_plain_ids_embeddings_and_a_generation_config(model):
    config = hf.GenerationConfig(max_new_tokens=12, min_new_tokens=12, repetition_penalty=2.0)
    embeddings = model.get_input_embeddings()(IDS[1:])
    for args, options in (
        ((IDS[1:], config), {}),
        ((), {"inputs_embeds": embeddings, "generation_config": config}),
    ):
        actual = model.generate(*args, **options)
        assert execution_path(model) == GRAPH
        assert torch.equal(actual, type(model).generate(model, *args, **options))


class Collector(list):
    put = list.append

    def end(self):
        self.append(torch.tensor(-1))


def test_a_streamer_gets_what_the_stock_loop_gives_it(model):
    ours, theirs = Collector(), Collector()
    generate(model, streamer=ours)
    assert execution_path(model) == GRAPH
    generate(model, streamer=theirs, stock_loop=True)
    assert len(ours) == 14
    torch.testing.assert_close(list(ours), list(theirs))


def test_stop_strings(model):
    letters = {"abcdef"[i] if i < 6 else chr(0x100 + i): i for i in range(99)}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(letters, [])))
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    stop = tokenizer.decode(generate(model, IDS[1:]).sequences[0, 9])
    output = assert_as_stock_loop(model, IDS[1:], stop_strings=[stop], tokenizer=tokenizer)
    assert output.sequences.shape[1] <= 10


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_conversation_goes_on_from_the_callers_cache(tiny, family):
    model = inject_model(tiny(family, initializer_range=0.2), quantize="int8")
    results = []
    for stock_loop in (False, True):
        cache = hf.DynamicCache(config=model.config)
        options = {CACHE: cache, "stock_loop": stock_loop}
        first = generate(model, IDS[1:], return_dict_in_generate=False, **options)
        assert cache.get_seq_length() == 17
        results.append(generate(model, torch.cat([first, IDS[1:]], 1), **options))
        generate(model, IDS[1:].flip(1))  # reuses the graph, whose memory the cache must not share
    assert_identical(*results)
    for ours, theirs in zip(*(result[CACHE].layers for result in results), strict=True):
        assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)


def test_a_callback_that_raises_leaves_the_model_usable(model):
    def fail(ids, scores):
        if ids.shape[1] == 10:
            raise KeyError("mine")
        return scores

    with pytest.raises(KeyError, match="mine"):
        generate(model, logits_processor=[fail])
    assert_as_stock_loop(model)


def test_inference_mode_and_then_none(model):
    with torch.inference_mode():
        assert_as_stock_loop(model)
    assert_as_stock_loop(model)


def test_a_misspelt_argument_is_refused(model):
    generate(model)
    with pytest.raises(ValueError, match="max_new_token"):
        model.generate(**prompt(model), max_new_token=3)
    assert execution_path(model) == "no step, since the call ended before decoding"


def test_continuous_batching_is_the_latest_call(model):
    twin = copy.copy(model)
    generate(model), generate(twin)
    assert twin.generate_batch([]) == {}
    assert execution_path(twin) == "no step, since the call ended before decoding"
    assert execution_path(model) == GRAPH


@given(
    st.lists(st.sampled_from([-torch.inf, -3.0, 0.0, 0.5, 2.0]) | st.floats(-9, 9), min_size=1),
    st.floats(0, 1),
    st.integers(1, 4),
)
def test_top_p_with_ties(values, top_p, kept):
    scores = torch.tensor([[*values, 1.0]])
    stock = hf.TopPLogitsWarper(top_p, min_tokens_to_keep=kept)
    assert torch.equal(fast_processor(stock, scores)(IDS, scores.clone()), stock(IDS, scores))


@pytest.mark.parametrize("shape", [(1, 1), (1, 49152), (5, 1001)])
@torch.no_grad()
def test_drawing_gives_torchs_tokens_and_leaves_its_generator_alike(shape):
    ours, theirs, source = (torch.Generator().manual_seed(3) for _ in range(3))
    for spread in (0.0, 1.0, 40.0) * 5:
        weights = (torch.randn(shape, generator=source) * spread).softmax(-1)
        expected = torch.multinomial(weights, 1, generator=theirs)[:, 0]
        assert torch.equal(draw(weights, ours), expected)
    assert torch.equal(ours.get_state(), theirs.get_state())
    with pytest.raises(RuntimeError, match="probability"):
        draw(torch.full(shape, -torch.inf).softmax(-1))
