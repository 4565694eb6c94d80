"""Ranks that disagree, threads that share a model, and decoding on graphs."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel import rank_checks
from parallel.comparing import TIED_LLAMA, assert_same_everywhere, compare, split
from parallel.tiny_models import VOCABULARY, build
from support import operators
from torch.testing import assert_close

from opdeck import kernelize
from opdeck.inject import execution_path
from opdeck.parallel.parallelize import local_shard_ranges
from opdeck.parallel.ranks import lock

checks = rank_checks.RankChecks(__name__)
IDS = torch.tensor([[5, 6, 7]])
LONG = {"max_new_tokens": 12, "min_new_tokens": 12}


def run_checks(labels):
    return rank_checks.run(checks, labels)


DISAGREEMENTS = {
    "ids": ("input_ids: rank 1 has other values", lambda m, n: m(IDS + n)),
    "masks": ("attention_mask: rank 1", lambda m, n: m(IDS, attention_mask=(4 + n < IDS).long())),
    "shapes": (r"\[1, 3\], and rank 1 has torch.int64 \[1, 2\]", lambda m, n: m(IDS[:, n:])),
    "labels": ("labels: rank 0 has nothing", lambda m, n: m(IDS, labels=IDS if n else None)),
    "floats": ("inputs_embeds", lambda m, n: m(inputs_embeds=torch.ones(1, 2, 72) + n / 100)),
    "settings": (
        "max_new_tokens: rank 0 has 2",
        lambda m, n: m.generate(IDS, max_new_tokens=2 + n),
    ),
    "methods": ("the method", lambda m, n: (m.generate if n else m)(IDS)),
    "modes": ("training mode", lambda m, n: m.train(bool(n))(IDS)),
    "the base model": ("input_ids", lambda m, n: m.model(IDS + n)),
}


@checks.on(2, 3, each=DISAGREEMENTS)
def a_disagreement_is_named_on_every_rank(case):
    message, call = case
    stock = build(TIED_LLAMA)
    ours = split(stock)
    with mock.patch.object(lock, "GRACE_SECONDS", 0.05), pytest.raises(ValueError, match=message):
        call(ours, int(dist.get_rank() == 1))
    assert_close(ours.eval()(IDS).logits, stock(IDS).logits, rtol=1e-4, atol=1e-4)


@checks.on(2)
def rounding_and_what_is_returned_on_one_rank_are_no_disagreement():
    ours = split(build(TIED_LLAMA))
    ours(inputs_embeds=torch.ones(1, 2, 72) + 1e-7 * dist.get_rank())
    with torch.no_grad():
        ours(IDS, **{"labels": IDS, "output_hidden_states": True} if dist.get_rank() else {})
    streamer = mock.Mock(spec=["put", "end"], put=lambda _: torch.rand(3))
    streamer = None if dist.get_rank() else streamer
    for options in ({}, {"cache_implementation": "static"}):
        text = ours.generate(IDS, do_sample=True, streamer=streamer, **LONG, **options)
        assert_same_everywhere(text)


@checks.on(2, 3)
def threads_are_served_in_turn():
    stock = build(TIED_LLAMA)
    ours, prompts = split(stock), [torch.randint(3, VOCABULARY, (1, 2 + n % 2)) for n in range(4)]
    barrier = threading.Barrier(4)

    @torch.no_grad()
    def answer(model, number):
        ids = prompts[number]
        return model.generate(ids, **LONG) if number % 2 else model(ids).logits.argmax(-1)

    def serve(number):
        barrier.wait()
        time.sleep(0.02 * ((number + dist.get_rank()) % 4))  # each rank's come in another order
        return [answer(ours, number) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(serve, range(4)))
    assert_close(answers, [[answer(stock, number)] * 5 for number in range(4)])


@checks.on(
    2, each=[f"{name}: {mode}" for name in (TIED_LLAMA, "gpt2", "t5") for mode in ("", "int8")]
)
def decoding_runs_on_graphs(case):
    name, _, mode = case.partition(": ")
    ours = split(build(name), quantize=mode or None)
    shown = {**LONG, "return_dict_in_generate": True, "output_logits": True}
    with ours.register_forward_hook(lambda *_: None):
        expected = ours.generate(IDS, **shown).logits
        assert "has a hook" in execution_path(ours)
    shelves = []
    for _ in range(2):
        assert_close(ours.generate(IDS, **shown).logits, expected, rtol=1e-5, atol=1e-5)
        assert execution_path(ours) == "a graph for each step"
        shelves.append(ours.generate.inner.graphs._cache._idle[0])
    assert shelves[0] is shelves[1]


@checks.on(2)
def the_ranks_capture_together_or_not_at_all():
    stock = build(TIED_LLAMA)
    ours, expected = split(stock), stock.generate(IDS, **LONG)
    assert torch.equal(ours.generate(IDS, **LONG), expected)
    if dist.get_rank():
        ours.generate.inner.graphs.clear()
    assert torch.equal(ours.generate(IDS, **LONG), expected)
    assert execution_path(ours) == "a graph for each step"
    if dist.get_rank():
        ours.lm_head.register_forward_hook(lambda *_: None)
    assert torch.equal(ours.generate(IDS, **LONG), expected)
    assert ("another rank", "has a hook")[dist.get_rank()] in execution_path(ours)


@checks.on(2)
def beams_and_candidates_stay_in_step():
    stock = build(TIED_LLAMA)
    ours, few = split(stock), {"suppress_tokens": list(range(7, VOCABULARY))}
    lookup = {"prompt_lookup_num_tokens": 2, "max_new_tokens": 40, "min_new_tokens": 40, **few}
    for options in ({"num_beams": 3, **LONG}, lookup):
        expected = stock.generate(IDS, **options)
        for _ in range(2):
            assert torch.equal(ours.generate(IDS, **options), expected)
            assert execution_path(ours) == "a graph for each step"
            if dist.get_rank():  # so that the ranks differ in what they have captured and seen
                ours.generate.inner.graphs.clear()

    def draw_on_one_rank(ids, scores):
        torch.rand(dist.get_rank())
        return scores

    sampled = {"num_beams": 3, "do_sample": True, "logits_processor": [draw_on_one_rank]}
    assert_same_everywhere(ours.generate(IDS, **sampled, **LONG))


@checks.on(2)
def quantized_layers_stay_fused():
    from opdeck.integrations.transformers.fusion.fused_block import FusedBlock

    ours = split(build(TIED_LLAMA, attention_bias=True), quantize="int8")
    with torch.no_grad():
        fused = ours(IDS).logits  # the first call also tries the fused blocks on copies
        with mock.patch.object(FusedBlock, "_fused", return_value=None):
            assert torch.equal(fused, ours(IDS).logits)
        with torch.profiler.profile() as profile:
            ours(IDS)
    names = [event.name for event in profile.events()]
    assert sum("rotate_pairs" in name for name in names) == 4
    assert sum("gated_activation" in name for name in names) == 2


@checks.on(2, each={"before": True, "after": False})
def kernel_hooks_serve_a_sharded_model(is_first):
    stock = build(TIED_LLAMA)
    ours = split(kernelize(copy.deepcopy(stock))) if is_first else kernelize(split(stock))
    assert local_shard_ranges(ours) == local_shard_ranges(split(stock))
    assert {"rotate", "norm_backward"} <= operators(lambda: compare(stock, ours))


test_on_ranks = checks.as_test()
