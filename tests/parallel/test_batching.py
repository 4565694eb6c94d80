"""Continuous batching on a tensor-parallel model, and ranks that would decide or fail alone."""

import contextlib
import functools
import io
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from architectures import tiny_model
from parallel import rank_checks
from parallel.comparing import TIED_LLAMA, assert_same_everywhere, common_folder, split
from parallel.tiny_models import build
from torch.distributed.device_mesh import DeviceMesh
from transformers import GenerationConfig

from opdeck import get_accelerator
from opdeck.cli import main
from opdeck.inject import execution_path
from opdeck.inject.batching import decoder, passes
from opdeck.inject.batching.requests import Limits, Request
from opdeck.inject.decode import step_graphs
from opdeck.integrations.transformers.batching import open_batcher, trial
from opdeck.ops.all_reduce import channel
from opdeck.parallel.agreement.failures import RanksPartedError
from opdeck.parallel.ranks import lock

checks = rank_checks.RankChecks(__name__)
LIMITS = Limits(max_batch=2, context=40, cache_tokens=48, chunk_tokens=8, page_tokens=4)
ON_GRAPHS = "continuous batching, with a graph for each step"
PREFIX = [9, 40, 17, 88, 23, 5, 61, 30, 72]
REQUESTS = [
    Request([*PREFIX, 11, 12], 14, {"min_new_tokens": 14}),
    Request([50], 22, {"min_new_tokens": 22, "do_sample": True}, seed=1),
    Request([*PREFIX, 44], 18, {"min_new_tokens": 18, "repetition_penalty": 1.5}),
]
SHORT = [replace(request, max_new_tokens=4, settings={}) for request in REQUESTS]


def run_checks(labels):
    return rank_checks.run(checks, labels)


def answers(batcher, requests):
    """Each one's tokens, or its error."""
    found = {batcher.add(request): [] for request in requests}
    while not batcher.is_idle:
        for update in batcher.step():
            found[update.ticket] = update.error or [*found[update.ticket], update.token.id]
    return list(found.values())


def generated(model, request):
    torch.manual_seed(request.seed or 0)
    ids, most = torch.tensor([request.prompt]), request.max_new_tokens
    tokens = model.generate(input_ids=ids, max_new_tokens=most, **request.settings)
    return tokens[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def assert_as_generate(batcher, model, requests):
    assert answers(batcher, requests) == [generated(model, request) for request in requests]


@functools.cache
def llama():
    """The ranks have 6 heads and 3, and so their tokens take unequal memory."""
    return split(build(TIED_LLAMA))


MODELS = {
    "llama": (llama, ON_GRAPHS),
    "int8": (lambda: split(build("llama, one key head, biases"), quantize="int8"), ON_GRAPHS),
    "hybrid": (lambda: split(tiny_model("lfm2")), ON_GRAPHS),
    "experts": (lambda: split(build("mixtral")), "continuous batching"),
    "in turn": (lambda: split(build("t5")), "requests in turn"),
}


@checks.on(2, each=MODELS)
def the_tokens_are_those_of_generate(case):
    make, path = case
    model = make()
    batcher = open_batcher(model, LIMITS)
    assert_as_generate(batcher, model, REQUESTS)
    assert batcher.path.startswith(path)


@checks.on(2)
def each_request_has_its_adapter():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = split(peft.get_peft_model(build(TIED_LLAMA), config).eval())
    adapted = generated(model, REQUESTS[0])
    with model.disable_adapter():
        base = generated(model, REQUESTS[0])
    batcher = open_batcher(model, LIMITS)
    requests = [replace(REQUESTS[0], adapter=name) for name in ("default", None)]
    assert answers(batcher, requests) == [adapted, base] and adapted != base
    assert batcher.path == ON_GRAPHS


@checks.on(2)
def guidance_calls_the_model_on_every_rank():
    guided = replace(SHORT[0], settings={"guidance_scale": 3.0})
    assert_as_generate(open_batcher(llama(), LIMITS), llama(), [guided, SHORT[1]])


@checks.on(2)
def generate_batch_gives_the_same_and_keeps_its_graphs():
    model, prompts = llama(), [list(request.prompt) for request in REQUESTS]
    expected = [generated(model, Request(prompt, 9)) for prompt in prompts]
    config = GenerationConfig(max_new_tokens=9, eos_token_id=2)
    for captures, forgets in ((1, False), (0, True), (1, False)):
        with mock.patch.object(decoder, "capture_step", wraps=decoder.capture_step) as capture:
            outputs = model.generate_batch(prompts, config).values()
        assert [output.generated_tokens for output in outputs] == expected
        assert execution_path(model) == ON_GRAPHS and capture.call_count == captures
        if forgets and dist.get_rank():
            model.generate.inner.graphs.clear()


@checks.on(2)
def the_limits_follow_the_rank_with_least_room():
    free = (1 << 20, 1 << 30)[dist.get_rank()]
    with mock.patch.object(type(get_accelerator()), "available_memory", return_value=free):
        limits = open_batcher(llama()).limits
    first_ranks_token = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, width, bytes
    assert limits.cache_tokens == (1 << 20) // 4 // first_ranks_token


ON_ONE_RANK = {
    "a hook": (lambda m: m.lm_head.register_forward_hook(lambda *_: None), "has a hook"),
    "a capture": (
        lambda _: mock.patch.object(step_graphs, "_Graph", side_effect=MemoryError("no room")),
        "own steps, since its capture failed: MemoryError: no room",
    ),
    "the trial": (lambda _: mock.patch.object(trial, "_is_within", return_value=False), "in turn"),
    "no kernel": (
        lambda _: mock.patch.object(passes, "has_paged_kernel", return_value=False),
        ON_GRAPHS,
    ),
}


@checks.on(2, each=ON_ONE_RANK)
def all_take_the_way_that_one_rank_must(case):
    obstacle, path = case
    model = llama()
    expected = generated(model, REQUESTS[1])
    with obstacle(model) if dist.get_rank() else contextlib.nullcontext():
        batcher = open_batcher(model, replace(LIMITS, max_batch=1))
        batcher.warm_up()
        assert answers(batcher, REQUESTS[1:2]) == [expected]
    assert path in batcher.path


@checks.on(2)
def a_request_that_fails_on_any_rank_fails_alone_and_everywhere():
    def refuse(ids, scores):
        raise KeyError("no grammar")

    def too_late(ids, scores, **_):
        raise LookupError("no clock")

    def too_long(module, args):
        if args[0].shape[1] == 7:
            raise IndexError("no such position")

    model, rank = llama(), dist.get_rank()
    batcher = open_batcher(model, LIMITS)
    faulty = {
        "temperature": Request([5], 4, {"do_sample": True, "temperature": 1.0 - 2 * rank}),
        "no grammar": Request([5], 4, processors=[] if rank else [refuse]),
        "no clock": Request([5], 4, {"stopping_criteria": [too_late] if rank else []}),
        "no such position": Request([6] * 7, 4),  # on all ranks, in the middle of a pass
    }
    with model.model.layers[1].register_forward_pre_hook(too_long):
        first, *errors, last = answers(batcher, [SHORT[0], *faulty.values(), SHORT[1]])
    assert list(map(type, errors)) == [ValueError, KeyError, LookupError, IndexError]
    assert all(text in str(error) for text, error in zip(faulty, errors, strict=True))
    assert [first, last] == [generated(model, request) for request in SHORT[:2]]


@checks.on(2)
def the_first_rank_draws_the_tokens():
    batcher = open_batcher(llama(), LIMITS)
    torch.manual_seed(dist.get_rank())
    assert_same_everywhere(torch.tensor(answers(batcher, [replace(REQUESTS[1], seed=None)])))


@checks.on(2)
def ranks_with_other_requests_or_limits_are_told():
    model, rank = llama(), dist.get_rank()
    with mock.patch.object(lock, "GRACE_SECONDS", 0.05):
        with pytest.raises(ValueError, match="max_batch: rank 0 has 1, and rank 1 has 2"):
            open_batcher(model, Limits(max_batch=1 + rank))
        with pytest.raises(ValueError, match="disagree on the checksum of a batcher's requests"):
            answers(open_batcher(model, LIMITS), [SHORT[rank]])
        with pytest.raises(ValueError, match="disagree on the checksum of the inputs"):
            model.generate_batch([[5 + rank]], max_new_tokens=2)
        with pytest.raises(ValueError, match="max_new_tokens: rank 0 has 2, and rank 1 has 3"):
            model.generate_batch([[5]], max_new_tokens=2 + rank)


@checks.on(2)
def another_thread_may_generate_meanwhile():
    model = llama()
    expected = [generated(model, request) for request in REQUESTS[::2]]
    batcher = open_batcher(model, LIMITS)
    with ThreadPoolExecutor(1) as pool:
        others = pool.map(generated, [model] * 2, REQUESTS[::2])
        assert answers(batcher, REQUESTS[::2]) == list(others) == expected


@checks.on(2, each={"shared memory": True, "gloo": False})
def an_error_in_one_ranks_pass_ends_all_with_its_cause(has_shared_memory):
    def fail(*_):
        raise MemoryError("no room")

    group = dist.new_group()  # which is of no use afterwards
    if not has_shared_memory:
        channel._channels[group] = None
    mesh = DeviceMesh.from_group(group, "cpu")
    model = split(build(TIED_LLAMA), device_mesh=mesh)
    batcher = open_batcher(model, LIMITS)
    assert_as_generate(batcher, model, SHORT)
    if dist.get_rank():
        model.model.layers[1].register_forward_pre_hook(fail)
    with mock.patch.object(lock, "GRACE_SECONDS", 0.2):
        for _ in range(2):
            with pytest.raises(RanksPartedError, match="rank 1 failed: MemoryError: no room"):
                answers(batcher, SHORT)


@checks.on(2, each=["a busy port", "no key", "an encoder"])
def only_the_first_rank_says_why_a_server_cannot_start(case):
    with common_folder() as folder, socket.create_server(("127.0.0.1", 0)) as taken:
        if not dist.get_rank():
            build("bert").save_pretrained(folder)
        dist.barrier()
        flags, message = {
            "a busy port": (["--port", str(taken.getsockname()[1])], "cannot listen on"),
            "no key": (["--host", "0.0.0.0", "--port", "0"], "needs an API key"),
            "an encoder": (["--port", "0"], "several ranks needs a model that generates"),
        }[case]
        with (
            mock.patch.object(signal, "signal"),
            # So that nothing listens beyond loopback, even if the check of the key were lost.
            mock.patch("socket.create_server") if case == "no key" else contextlib.nullcontext(),
            mock.patch.dict(os.environ),
            contextlib.redirect_stderr(io.StringIO()) as shown,
        ):
            os.environ.pop("OPDECK_API_KEY", None)
            assert main(["serve", folder, *flags]) == 1
    lines = shown.getvalue().splitlines()
    assert [message in line for line in lines] == [True] * (dist.get_rank() == 0)


test_on_ranks = checks.as_test()
