"""Many clients, each of which asks again as soon as it has its answer. Every tenth hangs up."""

import itertools
import random
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from .client import Body, Client, Exchange
from .prompts import Chat
from .replies import Reply, ReplyError, read_answer, read_stream
from .servers import STREAM, Server

WAITING, IN_PROMPT, MID_STREAM = "while waiting", "in the prompt", "mid-stream"
_PATIENCE = 0.2  # seconds, of a client that leaves while it waits
_MOST_ERRORS = 100
_TEXT = re.compile(rb'"content": ?"[^"]')


class Question(NamedTuple):
    chat: Chat
    own_tokens: int  # of its prompt, which no other question has
    new_tokens: int
    settings: Body


@dataclass
class Outcome:
    answers: list[tuple[int, Reply]] = field(default_factory=list)  # with the question's index
    errors: list[str] = field(default_factory=list)
    left: Counter[str] = field(default_factory=Counter)
    resident_bytes: list[int] = field(default_factory=list)  # the server's, once a second


class _Visit(NamedTuple):
    question: int
    is_streamed: bool
    leaves: str | None = None


def send_crowd(
    server: Server, questions: Sequence[Question], clients: int, seconds: float, requests: int
) -> Outcome:
    """It asks until the `seconds` or the `requests` run out, and then waits for what is open."""
    outcome, process = Outcome(), psutil.Process(server.pid)
    plan = itertools.islice(_visits(questions), requests)
    visits: dict[Exchange, _Visit] = {}
    leavers: dict[Exchange, Exchange] = {}  # each with the request that was sent before it
    start = time.perf_counter()
    latest = Exchange(start, is_open=False)
    with Client(server.port) as client:
        while True:
            elapsed = time.perf_counter() - start
            if elapsed < seconds and len(outcome.errors) < _MOST_ERRORS:
                for visit in itertools.islice(plan, clients - len(visits)):
                    exchange = client.send(_body(server, questions[visit.question], visit))
                    if visit.leaves:
                        leavers[exchange] = latest
                    visits[exchange], latest = visit, exchange
                if len(outcome.resident_bytes) <= elapsed:
                    outcome.resident_bytes.append(process.memory_info().rss)
            if not visits:
                return outcome
            for exchange in client.receive(_PATIENCE / 2):
                if not exchange.is_open:
                    leavers.pop(exchange, None)
                    _read(exchange, visits.pop(exchange), outcome)
            for exchange, ahead in list(leavers.items()):
                if (when := visits[exchange].leaves) and _is_time(when, exchange, ahead):
                    client.hang_up(exchange)
                    outcome.left[when] += 1
                    del visits[exchange], leavers[exchange]


def _visits(questions: Sequence[Question]) -> Iterator[_Visit]:
    draw, everyone = random.Random(0), range(len(questions))
    eighth = -(-len(questions) // 8)
    suited: dict[str, Sequence[int]] = {
        WAITING: everyone,
        IN_PROMPT: sorted(everyone, key=lambda at: questions[at].own_tokens)[-eighth:],
        MID_STREAM: sorted(everyone, key=lambda at: questions[at].new_tokens)[-eighth:],
    }
    for when in itertools.cycle(suited):
        for _ in range(8):
            yield _Visit(draw.choice(everyone), is_streamed=draw.random() < 0.7)
        yield _Visit(draw.choice(everyone), is_streamed=True)  # the next one watches it
        yield _Visit(draw.choice(suited[when]), when == MID_STREAM or draw.random() < 0.5, when)


def _body(server: Server, question: Question, visit: _Visit) -> Body:
    body = {"model": server.model, "messages": question.chat, "max_tokens": question.new_tokens}
    return {**body, **question.settings, **(STREAM if visit.is_streamed else {})}


def _is_time(when: str, exchange: Exchange, ahead: Exchange) -> bool:
    if when == WAITING:
        return time.perf_counter() - exchange.sent > _PATIENCE
    if when == IN_PROMPT:  # prompts enter in order, so its own begins when the one ahead is done
        return not ahead.is_open or _has_text(ahead)
    return _has_text(exchange)


def _has_text(exchange: Exchange) -> bool:
    return any(_TEXT.search(data) for _, data in exchange.pieces)


def _read(exchange: Exchange, visit: _Visit, outcome: Outcome) -> None:
    try:
        reply = read_stream(exchange) if visit.is_streamed else read_answer(exchange)
    except ReplyError as error:
        outcome.errors.append(str(error))
    else:
        outcome.answers.append((visit.question, reply))
