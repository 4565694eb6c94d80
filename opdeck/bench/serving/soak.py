"""A soak test: under a long load, every answer must be `generate`'s and memory must stay flat.

The KV cache is too small for all the prompts, so prefixes are evicted. The server's memory grows
until that cache is full, so a short soak may miss its memory target.
"""

from __future__ import annotations

import itertools
import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from opdeck.bench.results import Case, Goal
from opdeck.integrations.transformers.pretrained import load_model

from .load_generator import IN_PREFILL, MID_STREAM, WAITING, Outcome, Question, generate_load
from .models import Model
from .prompts import GREEDY, SAMPLED, Prompts
from .replies import latencies, seconds_per_token
from .servers import Server, opdeck_server

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CLIENTS, _QUESTIONS, _MAX_REQUESTS_PER_SECOND = 64, 128, 1000
_SYSTEM_TOKENS = (70, 128, 300, 500)
_QUESTION_TOKENS, _NEW_TOKENS = (12, 30, 60, 150, 400), (1, 8, 24, 48, 96, 200)
_CONTEXT, _CACHE_TOKENS = 1280, 8192  # the questions hold about three times as many
_MAX_GROWTH, _IDLE_SECONDS = 1.02, 30
Expected = tuple[str, int]  # an answer's text and its number of tokens


def run(model: Model, prompts: Prompts, seconds: float) -> Iterator[Case | Goal]:
    questions = mixed_questions(prompts)
    limits = ("--context", _CONTEXT, "--cache-tokens", _CACHE_TOKENS)
    with opdeck_server(model.path, *model.options, *limits) as server:
        requests = _CLIENTS + int(_MAX_REQUESTS_PER_SECOND * seconds)
        outcome = generate_load(server, questions, _CLIENTS, seconds, requests)
        load = _load_when_idle(server)
    if not outcome.answers:
        raise RuntimeError(f"no request was answered: {outcome.errors[:1]}")
    local = load_model(model.path, quantize=model.quantize)
    asked = {index for index, _ in outcome.answers}
    expected = {at: _generate(local, prompts, questions[at]) for at in asked}
    yield from results(f"{model.name} {_CLIENTS} clients", outcome, expected, load)
    distinct = sum(questions[at].unique_tokens + tokens for at, (_, tokens) in expected.items())
    name = f"{model.name} {_CLIENTS} clients: distinct tokens, over the cache's"
    yield Goal(name, distinct / load["cache_tokens"], 1)


def mixed_questions(prompts: Prompts) -> list[Question]:
    """Half of them sample, and a third share one of a few system prompts."""
    draw, systems = random.Random(0), [prompts.passage(tokens) for tokens in _SYSTEM_TOKENS]
    questions = []
    for number in range(_QUESTIONS):
        tokens = draw.choice(_QUESTION_TOKENS)
        chat = prompts.chat(tokens, None if number % 3 else draw.choice(systems))
        settings = {**SAMPLED, "seed": number} if number % 2 else GREEDY
        questions.append(Question(chat, tokens, draw.choice(_NEW_TOKENS), settings))
    return questions


def results(
    name: str, outcome: Outcome, expected: Mapping[int, Expected], load: Mapping[str, int]
) -> Iterator[Case | Goal]:
    replies = [reply for _, reply in outcome.answers]
    wrong = [
        f"question {at} got {(reply.text, reply.new_tokens)}, and generate gives {expected[at]}"
        for at, reply in outcome.answers
        if (reply.text, reply.new_tokens) != expected[at]
    ]
    if wrong or outcome.errors:
        raise RuntimeError(
            f"{name}: {len(wrong)} wrong answers and {len(outcome.errors)} errors, such as: "
            + "; ".join([*wrong[:3], *outcome.errors[:3]])
        )
    cached = sum(r.cached_tokens for r in replies) / sum(r.prompt_tokens for r in replies)
    counts: dict[str, float | str] = {
        "answers": len(replies),
        **{
            f"disconnected {when}": outcome.disconnects[when]
            for when in (WAITING, IN_PREFILL, MID_STREAM)
        },
        "tokens/s": 1 / seconds_per_token(replies),
        "prompts cached, %": 100 * cached,
    }
    yield Case(name, {}, figures=counts)
    yield Case(f"{name}, opdeck", {}, figures=latencies(replies))
    fifths = _medians_of_parts(outcome.resident_bytes, 5)
    memory = {f"to {20 * (at + 1)}%": size / 1e6 for at, size in enumerate(fifths)}
    memory["most"] = max(outcome.resident_bytes) / 1e6
    yield Case(f"{name}, resident MB over the time", {}, figures=memory)
    open_requests = load["running"] + load["waiting"]
    yield Goal(f"{name}: requests left at the end", open_requests, 0, at_most=True)
    yield Goal(f"{name}: tokens in use at the end", load["tokens_in_use"], 0, at_most=True)
    growth = fifths[-1] / fifths[1]  # the first fifth is the warm-up
    yield Goal(f"{name}: memory at the end, over warmed up", growth, _MAX_GROWTH, at_most=True)


def _medians_of_parts(values: Sequence[int], parts: int) -> list[float]:
    """With fewer values than parts, a value counts in several of them."""
    starts = [len(values) * part // parts for part in range(parts + 1)]
    return [statistics.median(values[a : max(b, a + 1)]) for a, b in itertools.pairwise(starts)]


def _load_when_idle(server: Server) -> Mapping[str, int]:
    """The server needs a moment to notice the last disconnections."""
    deadline = time.monotonic() + _IDLE_SECONDS
    while True:
        load: Mapping[str, int] = server.health()
        if not (load["running"] or load["waiting"]) or time.monotonic() > deadline:
            return load
        time.sleep(0.1)


def _generate(model: PreTrainedModel, prompts: Prompts, question: Question) -> Expected:
    ids, settings = torch.tensor([prompts.encode(question.chat)]), dict(question.settings)
    sampling: dict[str, object] = {"do_sample": False}
    if isinstance(seed := settings.pop("seed", None), int):
        torch.manual_seed(seed)
        sampling = {"do_sample": True, **settings}
    tokens = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=question.new_tokens,
        **sampling,
    )[0, ids.shape[1] :].tolist()
    return prompts.decode(tokens), len(tokens)
