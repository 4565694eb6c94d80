"""Compares opdeck's throughput and latency with llama-server's, on the same requests.

The servers alternate, and a figure is the median of the rounds. Throughput includes the prompts'
time. llama-server has a slot for each client, and runs with or without flash attention, whichever
is faster in a workload's first round.
"""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opdeck.bench.results import OURS, Case, Goal

from . import checks
from .client import Body
from .models import Model
from .prompts import GREEDY, SAMPLED, Chat, Prompts
from .replies import Reply, first_token_seconds, latencies, seconds_per_token
from .servers import Server, llama_server, opdeck_server

PEER = "llama-server"
_CLIENTS, _CONTEXT, _CHECKED_TOKENS = 8, 1280, 16
_PAUSE = 0.25  # seconds, in which the idle server's threads stop spinning


class Workload(NamedTuple):
    title: str
    clients: int
    settings: Body = GREEDY
    speedup: float | None = None  # the target
    question_tokens: int = 40
    new_tokens: int = 128
    prefix_tokens: int = 0  # of a shared system prompt; if set, time to first token is measured


WORKLOADS = {
    "one": Workload("one client", 1, speedup=1.1),
    "eight": Workload("eight clients", _CLIENTS, speedup=1.3),
    "sampling": Workload("eight clients that sample", _CLIENTS, SAMPLED),
    "prefix": Workload(
        "a cached 1,000-token prefix", 1, question_tokens=16, new_tokens=4, prefix_tokens=1000
    ),
}
_MAX_PREFIX_RATIO, _PREFIX_ROUNDS = 1.5, 11


def run(
    model: Model,
    prompts: Prompts,
    works: Sequence[Workload],
    rounds: int,
    program: str | None,
    folder: Path,
) -> Iterator[Case | Goal]:
    with contextlib.ExitStack() as stack:
        peers = {}
        if program:
            file = model.as_gguf(folder)
            for flash in ("on", "off"):
                started = llama_server(program, file, _CLIENTS, _CONTEXT, "--flash-attn", flash)
                peers[flash] = stack.enter_context(started)
        ours = stack.enter_context(opdeck_server(model.path, *model.options))
        race = Race(prompts, ours, peers)
        race.check_values(compares_servers=not model.is_random)
        for work in works:
            yield from race.measure(model.name, work, rounds)


class Race:
    """`peers` are one llama-server for each setting of its flash attention."""

    def __init__(self, prompts: Prompts, ours: Server, peers: Mapping[str, Server]) -> None:
        self._prompts, self._ours, self._peers = prompts, ours, peers
        self._flash: dict[tuple[int, int], str] = {}  # the faster setting, by a workload's shape

    def check_values(self, *, compares_servers: bool) -> None:
        """Checks the generated texts, which also warms every server up."""
        chats = [self._prompts.chat(8 + 4 * client) for client in range(_CLIENTS)]
        greedy = [_body(chat, _CHECKED_TOKENS, GREEDY) for chat in chats]
        # Random weights soon repeat one token whatever the prompt, unless they sample.
        seeded = [_body(c, _CHECKED_TOKENS, {**SAMPLED, "seed": n}) for n, c in enumerate(chats)]
        mixed = [*greedy[::2], *seeded[1::2]]
        checks.check_equal(self._ours.stream(mixed), [self._ours.stream([b])[0] for b in mixed])
        ours = self._ours.stream(greedy) if compares_servers else None
        for peer in self._peers.values():
            theirs = peer.stream(greedy)
            if ours:
                checks.check_similar(ours, theirs)

    def measure(self, model: str, work: Workload, rounds: int) -> Iterator[Case | Goal]:
        system = self._prompts.passage(work.prefix_tokens) if work.prefix_tokens else None
        if system:
            rounds = _PREFIX_ROUNDS
            first = self._prompts.chat(work.question_tokens, system)  # fills the prefix caches
            for server in (self._ours, *self._peers.values()):
                server.stream([_body(first, work.new_tokens, work.settings)])
        by_server: dict[str, list[list[Reply]]] = {OURS: []}
        if self._peers:
            by_server[PEER] = []
        for number in range(rounds):
            chats = [self._prompts.chat(work.question_tokens, system) for _ in range(work.clients)]
            for name in sorted(by_server, reverse=bool(number % 2)):
                if name == OURS:
                    by_server[name].append(self._round(OURS, self._ours, work, chats))
                else:
                    by_server[name].append(self._peers_round(work, chats))
        yield from results(model, work, by_server, self._flash.get(_shape(work)))

    def _peers_round(self, work: Workload, chats: Sequence[Chat]) -> list[Reply]:
        """The first round runs with and without flash attention, and later ones use the faster."""
        shape = _shape(work)
        choices = [self._flash[shape]] if shape in self._flash else self._peers
        tried = {flash: self._round(PEER, self._peers[flash], work, chats) for flash in choices}
        self._flash[shape] = min(tried, key=lambda flash: _seconds(work, tried[flash]))
        return tried[self._flash[shape]]

    def _round(
        self, name: str, server: Server, work: Workload, chats: Sequence[Chat]
    ) -> list[Reply]:
        time.sleep(_PAUSE)
        replies = server.stream([_body(chat, work.new_tokens, work.settings) for chat in chats])
        for chat, reply in zip(chats, replies, strict=True):
            checks.check_counts(name, reply, len(self._prompts.encode(chat)), work.new_tokens)
            checks.check_cache(name, reply, work.prefix_tokens)
        return replies


def results(
    model: str,
    work: Workload,
    by_server: Mapping[str, Sequence[Sequence[Reply]]],
    flash: str | None,
) -> Iterator[Case | Goal]:
    """`by_server` has each server's replies in each round."""
    seconds: dict[str, float] = {}
    figures: dict[str, float | str] = {}
    for name, rounds in by_server.items():
        seconds[name] = statistics.median(_seconds(work, replies) for replies in rounds)
        if work.prefix_tokens:
            last = rounds[-1][0]
            figures[f"{name}, cached"] = f"{last.cached_tokens} of {last.prompt_tokens}"
        else:
            figures[f"{name}, tokens/s"] = 1 / seconds[name]
    if flash:
        figures["its flash attention"] = flash
    unit = "the first token" if work.prefix_tokens else "a token"
    case = Case(f"{model} {work.title}, {unit}", seconds, figures=figures)
    yield case
    for name, rounds in by_server.items():
        replies = [reply for each in rounds for reply in each]
        yield Case(f"{model} {work.title}, {name}", {}, figures=latencies(replies))
    if case.speedup and work.prefix_tokens:
        yield Goal(f"{case.name}, over {PEER}'s", 1 / case.speedup, _MAX_PREFIX_RATIO, at_most=True)
    elif case.speedup and work.speedup:
        yield Goal(f"{model} {work.title}, against {PEER}", case.speedup, work.speedup)


def _seconds(work: Workload, replies: Sequence[Reply]) -> float:
    return max(first_token_seconds(replies)) if work.prefix_tokens else seconds_per_token(replies)


def _shape(work: Workload) -> tuple[int, int]:
    return work.clients, work.prefix_tokens


def _body(chat: Chat, new_tokens: int, settings: Body) -> Body:
    return {"messages": chat, "max_tokens": new_tokens, "ignore_eos": True, **settings}
