"""Who runs when, on which pages, and that no request can harm another."""

import gc
import random
import weakref
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from architectures import tiny_model
from batches import (
    ON_GRAPHS,
    PAGED,
    advance,
    alone,
    assert_as_generate,
    drain,
    mixed_requests,
    request,
    scored,
    serve,
    small_batcher,
    tokens,
)
from decoding import counting_captures
from replays import program_of, steps_of
from support import native_only, operators

from opdeck import inject_model
from opdeck.inject.batching.requests import ContextError, Limits, Request
from opdeck.inject.batching.sizing import choose_sizes

kernels = native_only("paged_attention", "attention", "linear")


def quantized(name):
    return inject_model(tiny_model(name, num_hidden_layers=2), quantize="int8")


@pytest.fixture(scope="module")
def llama():
    return quantized("llama")


@pytest.fixture(scope="module")
def hybrid():
    return inject_model(tiny_model("lfm2_moe", num_dense_layers=4), quantize="int8")


@pytest.fixture(params=["llama", "hybrid"])
def model(request):
    return request.getfixturevalue(request.param)


def cached(results):
    return [updates[-1].cached_tokens for updates in results]


@pytest.mark.parametrize("steps_between", [0, 5])
def test_requests_join_and_leave(model, steps_between):
    assert_as_generate(model, mixed_requests(), steps_between=steps_between)


def test_each_has_its_own_settings_and_seed(llama):
    settings = [
        {"temperature": 0.6, "top_p": 0.8},
        {"top_k": 3, "repetition_penalty": 1.7},
        {"min_p": 0.3, "top_k": 0},
        {"do_sample": False, "no_repeat_ngram_size": 1},
        {"do_sample": False, "min_new_tokens": None},
        {},
        {},
    ]
    requests = [request(tokens(5), 6, seed, **each) for seed, each in enumerate(settings)]
    results = assert_as_generate(llama, requests, path=PAGED, max_batch=8)
    assert len({tuple(scored(updates)) for updates in results}) == len(requests)


def test_why_a_request_ends(llama):
    free = request(tokens(5), min_new_tokens=None)
    end = alone(llama, free)[2][0]
    stopped = request(tokens(5), min_new_tokens=None, eos_token_id=end)
    unbounded = Request(tokens(57), settings={"eos_token_id": None})
    results = serve(small_batcher(llama), [free, stopped, unbounded])
    assert [[update.finish for update in updates] for updates in results] == [
        [None] * 5 + ["length"],
        [None, None, "stop"],
        [None, None, "length"],
    ]


def test_without_a_seed_it_goes_by_torchs_generator(llama):
    batcher, twins, runs = small_batcher(llama), [request(tokens(5), seed=None)] * 2, []
    for _ in range(2):
        torch.manual_seed(4)
        runs.append(list(map(scored, serve(batcher, twins))))
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_the_likeliest_tokens_are_the_models_own(llama):
    asked = replace(request(tokens(5), 1, temperature=0.1), top_logprobs=3)
    ((update,),) = serve(small_batcher(llama), [asked])
    with torch.no_grad():
        values, ids = llama(torch.tensor([asked.prompt])).logits[0, -1].log_softmax(-1).topk(3)
    assert update.token.top == list(zip(ids.tolist(), values.tolist(), strict=True))


def test_a_prefix_is_found_to_the_token(llama):
    first = request(tokens(14), 3)
    answer = [token for token, _ in alone(llama, first)]
    prompts = [tokens(14), [*tokens(6), 1, 1], tokens(14) + answer + [1], [1, *tokens(14)]]
    requests = [first, *(request(prompt, 3) for prompt in prompts)]
    results = assert_as_generate(llama, requests, path=PAGED, max_batch=1, cache_tokens=128)
    # A prompt's last token gives the logits, and an answer's last was never computed.
    assert cached(results) == [0, 13, 6, 16, 0]


def test_a_hybrid_resumes_where_it_has_kept_its_state(hybrid):
    parting = [request(tokens(5) + tokens(9, seed), 3) for seed in (1, 2)]
    requests = [request(tokens(14), 3)] * 2 + parting
    results = assert_as_generate(hybrid, requests, path=PAGED, max_batch=1, cache_tokens=128)
    assert cached(results) == [0, 12, 0, 4]


def test_prompts_that_come_at_once_compute_their_prefix_once(model):
    requests = [request(tokens(24) + tokens(2, seed), 2) for seed in (1, 2, 3)]
    results = assert_as_generate(model, requests, path=PAGED, steps_between=0)
    assert sum(cached(results)) == 2 * 24


def test_others_decode_between_a_long_prompts_chunks(llama):
    batcher, updates = small_batcher(llama), defaultdict(list)
    short = batcher.add(request(tokens(2), 20))
    advance(batcher, updates, 2)
    long = batcher.add(request(tokens(40, 1), 1))
    order = [[update.ticket for update in batcher.step()] for _ in range(9)]
    assert order == [[], [short]] * 4 + [[long]]


def test_others_decode_between_many_short_prompts(llama):
    batcher = small_batcher(llama, max_batch=2, chunk_tokens=64)
    decoding = batcher.add(request(tokens(2), 20))
    advance(batcher, defaultdict(list), 2)
    for _ in range(6):
        batcher.add(request([5], 1))
    assert [batcher.step()[0].ticket == decoding for _ in range(9)] == [False, False, True] * 3


def test_a_hybrids_states_count_against_its_memory():
    bytes_of = {"token_bytes": 100, "state_bytes": 50_000}
    sizes = choose_sizes(Limits(), torch.device("cpu"), 10**6, positions=4096, **bytes_of)
    pages, states = sizes.pages * sizes.page_tokens, sizes.max_batch + sizes.most_states
    assert 0.99 * 10**6 < pages * 100 + states * 50_000 <= 10**6


def test_a_short_prompt_does_not_wait_for_a_long_one(llama):
    batcher = small_batcher(llama)
    long, short = (batcher.add(request(tokens(length, length), 1)) for length in (40, 3))
    assert list(drain(batcher)) == [short, long]


def test_the_latest_request_waits_again_when_the_pages_run_out(model):
    requests = [request(tokens(5, seed), 18, seed) for seed in range(3)]
    batcher, updates = small_batcher(model, context=None, cache_tokens=36), defaultdict(list)
    tickets, waiting = list(map(batcher.add, requests)), []
    while not batcher.is_idle:
        advance(batcher, updates)
        waiting.append(batcher.load().waiting)
    assert waiting[0] == 0 and max(waiting) == 2
    assert [scored(updates[t]) for t in tickets] == [alone(model, each) for each in requests]


@pytest.mark.parametrize("steps", [0, 1, 4, 99], ids=["waiting", "prompt", "decoding", "ended"])
def test_cancelling(model, steps):
    batcher, updates, later = small_batcher(model), defaultdict(list), request(tokens(22), 4)
    ticket = batcher.add(request(tokens(20), 6))
    advance(batcher, updates, steps)
    count = len(updates[ticket])
    assert (count == 6) == (steps == 99) and (count == 0) == (steps < 2)
    batcher.cancel(ticket), batcher.cancel(ticket)
    assert batcher.is_idle and batcher.load()[:3] == (0, 0, 0) and batcher.step() == []
    assert scored(serve(batcher, [later])[0]) == alone(model, later)


def raising(ids, scores):
    if ids.shape[1] > 6:
        raise KeyError("of a processor")
    return scores


def test_a_request_that_fails_harms_no_other(llama):
    good = request(tokens(5), 8)
    bad = [
        request(tokens(5), 8, processors=[raising]),
        request(tokens(5), 8, processors=[lambda ids, scores: scores.fill_(torch.nan)]),
        request(tokens(5), 8, stopping_criteria=[lambda ids, _: raising(ids, torch.tensor(False))]),
        request(tokens(5), 8, temperature=-1.0),
        request(tokens(5), 8, temprature=2.0),
        request(tokens(5), 8, num_beams=2),
        request(tokens(5), 8, kv_cache_dtype="int8"),
    ]
    batcher = small_batcher(llama, max_batch=8)
    first, *failed, last = serve(batcher, [good, *bad, good])
    assert scored(first) == scored(last) == alone(llama, good)
    causes = ["a processor", "probability", "a processor", "temperature", "temprature"]
    for updates, cause in zip(failed, [*causes, "num_beams", "kv_cache_dtype"], strict=True):
        assert updates[-1].token is None and cause in str(updates[-1].error)
    assert batcher.load().tokens_in_use == 0


def test_an_error_keeps_no_tensor_but_says_where_it_was(llama):
    held = []

    def failing(_, values):
        held.append(weakref.ref(values := torch.ones(3)))
        try:
            return values[9]
        except IndexError as error:
            raise MemoryError("no room") from error

    batcher = small_batcher(llama)
    gc.disable()
    try:
        results = serve(batcher, [request([5], processors=[failing])])
        with llama.lm_head.register_forward_pre_hook(failing):
            results += serve(batcher, [request([5])])
        assert [each() is None for each in held] == [True, True]
    finally:
        gc.enable()
    assert all("in failing" in update.error.__notes__[0] for (update,) in results)


def test_a_time_limit_is_no_error_of_a_request(llama):
    def late(ids, scores):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        serve(small_batcher(llama), [request([5], processors=[late])])


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_nan_in_a_neighbour_or_left_in_a_page_is_never_read(name):
    model = quantized(name)
    floats = model.model.embed_tokens = torch.nn.Embedding(131, 64).eval()
    floats.weight.data[95] = torch.nan
    poison = request([95] * 11, 9, do_sample=False)
    good = [request(tokens(n), 9, suppress_tokens=[95]) for n in (2, 5)]
    batcher = small_batcher(model, context=None, cache_tokens=36)
    beside, poisoned = serve(batcher, [good[0], poison])
    assert all(logprob != logprob for _, logprob in scored(poisoned))
    results = [beside, *serve(batcher, good)]
    assert list(map(scored, results)) == [alone(model, each) for each in (good[0], *good)]


def test_any_adds_and_cancels_leave_no_page_in_use(model):
    chance = random.Random(0)
    shapes = [(chance.randrange(20), chance.randrange(1, 6)) for _ in range(8)]
    requests = [
        request(tokens(20)[:shared] + tokens(own, seed), 3 + seed, seed)
        for seed, (shared, own) in enumerate(shapes)
    ]
    expected = [alone(model, each) for each in requests]
    batcher = small_batcher(model, context=None, cache_tokens=44, max_batch=4, chunk_tokens=6)
    asked, cancelled, updates = {}, set(), defaultdict(list)
    for _ in range(400):
        if (luck := chance.random()) < 0.2:
            at = chance.randrange(8)
            asked[batcher.add(requests[at])] = at
        elif luck < 0.28 and asked:
            cancelled.add(ticket := chance.choice(list(asked)[-6:]))
            batcher.cancel(ticket)
        else:
            advance(batcher, updates)
        load = batcher.load()
        assert load.running <= 4 and load.tokens_in_use + load.tokens_cached <= load.cache_tokens
    drain(batcher, updates)
    for ticket, at in asked.items():
        got = [update.token[:2] for update in updates[ticket]]
        assert got == expected[at][: len(got) if ticket in cancelled else None]
        assert all(u.cached_tokens < len(requests[at].prompt) for u in updates[ticket])
    assert batcher.load()[:3] == (0, 0, 0)


def test_a_step_is_one_native_graph_on_the_paged_kernel(llama):
    batcher = small_batcher(llama)
    with counting_captures() as made:
        batcher.warm_up()
        assert made.call_count == 3 and batcher.path == ON_GRAPHS
        assert {"paged_attention", "write_pages_"} <= operators(
            lambda: serve(batcher, [request([5], 1)])
        )
        serve(batcher, mixed_requests())
        assert made.call_count == 3
    (decoder,) = batcher._passes._decoders.values()
    for (graph,) in decoder._graphs.values():
        (captured,) = graph.replay.args
        program = program_of(captured)
        names = [step.operator.overloadpacket.__name__ for step in program.steps]
        ways = dict(zip(names, program.ways, strict=True))
        assert ways["paged_attention"] == ways["write_pages_"] == "kernel"
        assert "python" not in program.ways and steps_of(captured)["paged_attention"] == 2


def test_bad_requests_are_refused_at_once(llama):
    batcher = small_batcher(llama)
    for bad, cause in (
        (Request([]), "empty"),
        (Request([5], 0), "at least 1"),
        (Request([5, 131]), "from 0 to 130"),
        (Request([-1]), "from 0 to 130"),
        (Request([5.0]), "whole numbers"),
        (Request([5], adapter="poet"), "no adapter 'poet'"),
        (Request([5], seed=2**64), "64 bits"),
        (Request([5], top_logprobs=-1), "negative"),
    ):
        with pytest.raises(ValueError, match=cause):
            batcher.add(bad)
    with pytest.raises(ContextError, match="55 tokens and 6 new ones"):
        batcher.add(Request([5] * 55, 6))
    assert batcher.is_idle
    with pytest.raises(ValueError, match="max_batch"):
        Limits(max_batch=0)
    with pytest.raises(ValueError, match="more than the cache has: 32"):
        small_batcher(llama, cache_tokens=32)
