"""Whatever settings, callbacks and patches `generate` meets, it gives stock's tokens or error."""

import copy
import functools
import pkgutil
import signal
import sys
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import transformers as hf
from decoding import CACHE, GRAPH, IDS, assert_as_stock_loop, counting_captures, generate, prompt
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import native_only

from opdeck import inject_model
from opdeck.graphs.cache import GraphCache
from opdeck.inject import execution_path

uses_native_kernels = native_only("attention", "linear", "replay")
LLAMA = "transformers.models.llama.modeling_llama"
GENERATION = "transformers.generation"

SETTINGS = {
    "sampling": {"do_sample": True, "top_p": 0.8},
    "contrastive": {"penalty_alpha": 0.6},
    "dola": {"dola_layers": "low"},
    "beams": {"num_beams": 2},
    "several": {"num_return_sequences": 2},
    "penalty": {"repetition_penalty": 1.5},
    "early ends": {"eos_token_id": list(range(0, 99, 9)), "min_new_tokens": 4},
    "suppressed": {"suppress_tokens": list(range(40, 80))},
    "chunks": {"prefill_chunk_size": 4},
    "no tokenizer": {"stop_strings": ["a"]},
    "no pad": {"pad_token_id": None, "eos_token_id": None},
    "misspelt": {"temprature": 2.0},
}


def shift_positions(result):
    if result.get("position_ids") is not None:
        result["position_ids"] = result["position_ids"] + 3
    return result


# What each patch makes of the result of the function that it wraps.
PATCHES = {
    f"{LLAMA}.LlamaMLP.forward": lambda y: y * 3,
    f"{LLAMA}.LlamaMLP.__call__": lambda y: -y,
    f"{LLAMA}.LlamaRMSNorm.forward": torch.tanh,
    f"{LLAMA}.apply_rotary_pos_emb": lambda pair: (pair[0] * 4, pair[1]),
    f"{LLAMA}.rotate_half": lambda y: -y,
    f"{LLAMA}.create_causal_mask": lambda mask: mask,
    "torch.nn.functional.scaled_dot_product_attention": lambda y: y * 2,
    "torch.nn.functional.silu": lambda y: y + 1,
    "torch.nn.Linear.forward": lambda y: y * 1.5,
    "transformers.cache_utils.DynamicLayer.update": lambda pair: (pair[0], pair[1] * 2),
    f"{GENERATION}.GenerationMixin._update_model_kwargs_for_generation": shift_positions,
    f"{GENERATION}.GenerationMixin.prepare_inputs_for_generation": shift_positions,
    f"{GENERATION}.MinNewTokensLengthLogitsProcessor.__call__": lambda scores: -scores,
    f"{GENERATION}.LogitsProcessorList.__call__": lambda scores: scores.roll(1),
    f"{GENERATION}.EosTokenCriteria.__call__": lambda ended: ended,
}
# Our loop does the work of these itself, so only a patch from before the call can count.
LOOP_PATCHES = {
    "torch.argmax": lambda tokens: (tokens + 1) % 99,
    f"{GENERATION}.GenerationMixin._has_unfinished_sequences": lambda goes_on: goes_on,
    f"{GENERATION}.utils.StopCheck.__call__": lambda is_over: is_over,
}


class Run:
    """One call of `generate`, with a log of all that the caller's code saw."""

    def __init__(self, model):
        self.model, self.log, self.undo = model, [], ExitStack()
        self.cache = hf.DynamicCache(config=model.config)
        self.options = {"logits_processor": [], "stopping_criteria": []}

    def patch(self, path):
        stock, change = pkgutil.resolve_name(path), (PATCHES | LOOP_PATCHES)[path]

        @functools.wraps(stock, updated=())
        def patched(*args, **kwargs):
            self.log.append(path)
            return change(stock(*args, **kwargs))

        self.undo.enter_context(mock.patch(path, patched))

    def at_length(self, length, action):
        def criterion(ids, scores):
            if ids.shape[1] == length:
                action()
            return torch.zeros(len(ids), dtype=torch.bool)

        self.options["stopping_criteria"].append(criterion)

    def outcome(self, **options):
        try:
            with self.undo:
                sequences = generate(self.model, tokens=14, **self.options | options).sequences
        except Exception as error:
            return type(error), str(error), self.log
        return sequences.tolist(), self.cache.get_seq_length(), self.log


def read_the_cache(run):
    layer, run.options[CACHE] = run.cache.layers[1], run.cache
    run.at_length(12, lambda: run.log.append((run.cache.get_seq_length(), layer.keys.shape)))


def edit_the_cache(run):
    run.options[CACHE] = run.cache
    run.at_length(11, lambda: run.cache.layers[0].values.mul_(-3))


def fail(run):
    run.at_length(13, lambda: 1 / 0)


def edit_scores_in_place(run):
    run.options["logits_processor"].append(lambda ids, scores: scores.mul_(-1))


def want_another_argument(run):
    run.options["logits_processor"].append(lambda ids, scores, extra=0: scores)


def run_on_past_the_limit(run):
    run.options["stopping_criteria"].append(hf.MaxLengthCriteria(150))


def move_the_limit(run):
    run.options["stopping_criteria"].append(limit := hf.MaxLengthCriteria(19))
    run.at_length(12, lambda: setattr(limit, "max_length", 15))


def change_a_setting(run):
    attention = run.model.model.layers[0].self_attn
    run.undo.enter_context(mock.patch.object(attention, "scaling", attention.scaling))
    run.at_length(12, lambda: setattr(attention, "scaling", 5.0))


CALLBACKS = [
    *(read_the_cache, edit_the_cache, fail, edit_scores_in_place, want_another_argument),
    *(run_on_past_the_limit, move_the_limit, change_a_setting),
]


def outcome(model, names=(), callbacks=(), before=(), during=()):
    run = Run(model)
    for callback in callbacks:
        callback(run)
    for path in before:
        run.patch(path)
    for path in during:
        run.at_length(11, functools.partial(run.patch, path))
    options = {key: value for name in names for key, value in SETTINGS[name].items()}
    return run.outcome(**options)


@pytest.fixture
def models(tiny):
    """A stock model and an injected one, which has its graphs already."""
    stock = tiny("llama", initializer_range=0.2)
    model = inject_model(copy.deepcopy(stock))
    assert_as_stock_loop(model)
    return stock, model


def some(choices, most=2):
    return st.lists(st.sampled_from(list(choices)), max_size=most, unique=True)


@settings(max_examples=60)
@given(some(SETTINGS), some(CALLBACKS), some(PATCHES | LOOP_PATCHES, 1), some(PATCHES, 1))
@example(["contrastive"], [], [], [])
@example([], [read_the_cache], [], [])
@example([], [run_on_past_the_limit], [], [])
def test_drawn_calls(models, names, callbacks, before, during):
    stock, model = models
    drawn = (names, callbacks, before, during)
    assert outcome(model, *drawn) == outcome(stock, *drawn)


@pytest.mark.parametrize("path", PATCHES | LOOP_PATCHES)
def test_each_patch_is_obeyed_and_graphs_come_back(models, path):
    stock, model = models
    for when in ("before", "during") if path in PATCHES else ("before",):
        expected = outcome(stock, **{when: [path]})
        assert path in expected[-1]
        assert outcome(model, **{when: [path]}) == expected
        assert_as_stock_loop(model)


def test_a_method_that_is_replaced_on_the_model(models):
    results = []
    for model in models:
        stock = model._update_model_kwargs_for_generation
        model._update_model_kwargs_for_generation = lambda *a, stock=stock, **k: shift_positions(
            stock(*a, **k)
        )
        results.append(outcome(model))
    assert results[0] == results[1]


def test_a_callback_that_leaves_the_callers_cache_alone_keeps_the_graph(models):
    _, model = models
    cache = hf.DynamicCache(config=model.config)
    generate(model, **{CACHE: cache}, stopping_criteria=[lambda ids, scores: ids[:, -1] < 0])
    assert execution_path(model) == GRAPH
    assert [type(layer) for layer in cache.layers] == [hf.cache_utils.DynamicLayer] * 2
    assert cache.get_seq_length() == 17


def test_only_a_streamer_of_the_callers_is_watched(models):
    class Steering(hf.TextStreamer):
        def on_finalized_text(self, text, stream_end=False):
            attention.scaling *= 1.5

    tokenizer, results = mock.Mock(**{"decode.return_value": "word "}), []
    with mock.patch.object(
        GraphCache, "holds", autospec=True, side_effect=GraphCache.holds
    ) as holds:
        generate(models[1], IDS[1:], streamer=hf.TextIteratorStreamer(tokenizer))
    assert execution_path(models[1]) == GRAPH and holds.call_count < 5  # of twelve tokens
    for model in models:
        attention = model.model.layers[0].self_attn
        results.append(generate(model, IDS[1:], streamer=Steering(tokenizer)).logits)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_coverage_tool_sees_as_many_returns_as_calls(tiny):
    model, events = tiny("llama", num_hidden_layers=1), Counter()

    def tracer(frame, event, argument):
        frame.f_trace_lines = False
        events[event] += 1
        return tracer

    generate(inject_model(copy.deepcopy(model), quantize="int8"))  # so that nothing is imported
    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        generate(inject_model(model, quantize="int8"))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert execution_path(model) == GRAPH
    assert events["call"] == events["return"]


def test_token_types_go_on_after_the_cache_has_grown(tiny):
    model = inject_model(tiny("gpt2", n_positions=128, initializer_range=0.2), quantize="int8")
    ids = IDS.repeat(4, 1)
    assert_as_stock_loop(model, ids, tokens=110, token_type_ids=torch.arange(6).expand_as(ids))


def test_a_function_mode_sees_each_step(models):
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += function is torch.nn.functional.silu
            return function(*args, **(kwargs or {}))

    with Counting() as counter:
        generate(models[1])
    assert counter.calls == 2 * 12


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyboardInterrupt])
def test_a_signal_during_the_capture_propagates(tiny, kind):
    model = inject_model(tiny("llama", initializer_range=0.2), quantize="int8")
    cache = hf.DynamicCache(config=model.config)

    def handler(number, frame):
        raise kind("time is up")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with counting_captures() as captures, pytest.raises(kind, match="time is up"):
            captures.side_effect = lambda _: signal.raise_signal(signal.SIGUSR1)
            generate(model, **{CACHE: cache})
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert cache.get_seq_length() == 8
    assert_as_stock_loop(model)


def test_a_passing_failure_costs_one_call(models):
    _, model = models
    with counting_captures() as captures:
        captures.side_effect = torch.OutOfMemoryError("no room")
        assert_as_stock_loop(model, IDS[1:], path="its capture failed: OutOfMemoryError: no room")
        assert_as_stock_loop(model)  # the graph for this batch size is still there
    assert_as_stock_loop(model, IDS[1:])


def test_a_lasting_failure_is_tried_ever_more_rarely(tiny):
    model = inject_model(tiny("llama", num_hidden_layers=1))
    with counting_captures() as captures:
        captures.side_effect = RuntimeError("never")
        for _ in range(12):
            model.generate(**prompt(model), min_new_tokens=10, max_new_tokens=10)
            assert "never" in execution_path(model)
    assert captures.call_count == 3
