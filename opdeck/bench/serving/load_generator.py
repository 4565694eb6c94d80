"""A closed-loop load generator: each client sends its next request as soon as it has an answer.

Every tenth request disconnects early: in the queue, during prefill, or in the middle of its stream.
"""

import itertools
import math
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

WAITING, IN_PREFILL, MID_STREAM = "while waiting", "during prefill", "mid-stream"
_QUEUE_SECONDS = 0.2  # after which a client that gives up in the queue disconnects
_MAX_ERRORS = 100
_TEXT = re.compile(rb'"content": ?"[^"]')


class Question(NamedTuple):
    chat: Chat
    unique_tokens: int  # the part of its prompt that no other question shares
    new_tokens: int
    settings: Body


@dataclass
class Outcome:
    answers: list[tuple[int, Reply]] = field(default_factory=list)  # with the question's index
    errors: list[str] = field(default_factory=list)
    disconnects: Counter[str] = field(default_factory=Counter)  # by their moment
    resident_bytes: list[int] = field(default_factory=list)  # the server's, once a second


class _Request(NamedTuple):
    question: int
    is_streamed: bool
    disconnects: str | None = None  # the moment, if it does


def generate_load(
    server: Server, questions: Sequence[Question], clients: int, seconds: float, requests: int
) -> Outcome:
    """Sends requests until `seconds` or `requests` run out, and then waits for the open ones."""
    outcome, process = Outcome(), psutil.Process(server.pid)
    plan = itertools.islice(_plan_requests(questions), requests)
    in_flight: dict[Exchange, _Request] = {}
    disconnecting: dict[Exchange, Exchange] = {}  # each with the request that was sent before it
    start = time.perf_counter()
    latest = Exchange(start, is_open=False)
    with Client(server.port) as client:
        while True:
            elapsed = time.perf_counter() - start
            if elapsed < seconds and len(outcome.errors) < _MAX_ERRORS:
                for request in itertools.islice(plan, clients - len(in_flight)):
                    exchange = client.send(_body(server, questions[request.question], request))
                    if request.disconnects:
                        disconnecting[exchange] = latest
                    in_flight[exchange], latest = request, exchange
                if len(outcome.resident_bytes) <= elapsed:
                    outcome.resident_bytes.append(process.memory_info().rss)
            if not in_flight:
                return outcome
            for exchange in client.receive(_QUEUE_SECONDS / 2):
                if not exchange.is_open:
                    disconnecting.pop(exchange, None)
                    _read(exchange, in_flight.pop(exchange), outcome)
            for exchange, ahead in list(disconnecting.items()):
                when = in_flight[exchange].disconnects
                if when and _should_disconnect(when, exchange, ahead):
                    client.disconnect(exchange)
                    outcome.disconnects[when] += 1
                    del in_flight[exchange], disconnecting[exchange]


def _plan_requests(questions: Sequence[Question]) -> Iterator[_Request]:
    """An endless sequence, in which the requests that disconnect are long enough to do so."""
    rng, indices = random.Random(0), range(len(questions))
    eighth = math.ceil(len(questions) / 8)
    suited: dict[str, Sequence[int]] = {
        WAITING: indices,
        IN_PREFILL: sorted(indices, key=lambda index: questions[index].unique_tokens)[-eighth:],
        MID_STREAM: sorted(indices, key=lambda index: questions[index].new_tokens)[-eighth:],
    }
    for when in itertools.cycle(suited):
        for _ in range(8):
            yield _Request(rng.choice(indices), is_streamed=rng.random() < 0.7)
        # The next request's prefill begins when this one's first token arrives.
        yield _Request(rng.choice(indices), is_streamed=True)
        yield _Request(rng.choice(suited[when]), when == MID_STREAM or rng.random() < 0.5, when)


def _body(server: Server, question: Question, request: _Request) -> Body:
    body = {"model": server.model, "messages": question.chat, "max_tokens": question.new_tokens}
    return {**body, **question.settings, **(STREAM if request.is_streamed else {})}


def _should_disconnect(when: str, exchange: Exchange, ahead: Exchange) -> bool:
    if when == WAITING:
        return time.perf_counter() - exchange.sent > _QUEUE_SECONDS
    if when == IN_PREFILL:  # prompts are prefilled in the order of their arrival
        return not ahead.is_open or _has_text(ahead)
    return _has_text(exchange)


def _has_text(exchange: Exchange) -> bool:
    return any(_TEXT.search(data) for _, data in exchange.pieces)


def _read(exchange: Exchange, request: _Request, outcome: Outcome) -> None:
    try:
        reply = read_stream(exchange) if request.is_streamed else read_answer(exchange)
    except ReplyError as error:
        outcome.errors.append(str(error))
    else:
        outcome.answers.append((request.question, reply))
