"""Parses the responses that the client has recorded, and computes throughput and latency."""

import itertools
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opdeck._utils.imports import require

from .client import Exchange


class ReplyError(RuntimeError):
    """A server refused a request, or its response is incomplete."""


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    sent: float
    ended: float
    arrivals: Sequence[float] = ()  # of a stream's chunks that have text


def read_json(exchange: Exchange) -> Any:
    return json.loads(b"".join(data for _, data in _content(exchange)))


def read_answer(exchange: Exchange) -> Reply:
    answer = read_json(exchange)
    return _reply(exchange, answer["choices"][0]["message"]["content"] or "", answer["usage"], ())


def read_stream(exchange: Exchange) -> Reply:
    texts, arrivals, usage, is_done = [], [], None, False
    for arrival, data in _events(exchange):
        if is_done := data == b"[DONE]":
            break
        chunk = json.loads(data)
        if "error" in chunk:
            raise ReplyError(f"the stream ended in an error: {chunk['error']}")
        usage = chunk.get("usage") or usage
        if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
            texts.append(text)
            arrivals.append(arrival)
    if not (is_done and usage):
        raise ReplyError(f"the stream has no {'usage' if is_done else '[DONE]'}")
    return _reply(exchange, "".join(texts), usage, arrivals)


def _reply(
    exchange: Exchange, text: str, usage: dict[str, Any], arrivals: Sequence[float]
) -> Reply:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    counts = usage["prompt_tokens"], cached, usage["completion_tokens"]
    return Reply(text, *counts, exchange.sent, exchange.pieces[-1][0], arrivals)


def _events(exchange: Exchange) -> Iterator[tuple[float, bytes]]:
    """The data of each server-sent event, with the time at which its line was complete."""
    rest = b""
    for arrival, data in _content(exchange):
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield arrival, line.removeprefix(b"data:").strip()


def _content(exchange: Exchange) -> list[tuple[float, bytes]]:
    h11 = require("h11", "serve")
    parser, status, content = h11.Connection(h11.CLIENT), None, []
    parser.send(h11.Request(method="GET", target="/", headers=[("Host", "")]))
    try:
        for arrival, data in [*exchange.pieces, (math.inf, b"")]:
            parser.receive_data(data)
            while isinstance(event := parser.next_event(), h11.Response | h11.Data):
                if isinstance(event, h11.Response):
                    status = event.status_code
                else:
                    content.append((arrival, bytes(event.data)))
    except h11.RemoteProtocolError as error:
        raise ReplyError(f"the answer broke off: {error}") from error
    if status != 200:
        said = b"".join(data for _, data in content).decode(errors="replace")
        raise ReplyError(f"status {status}: {said[:300]}")
    return content


def seconds_per_token(replies: Sequence[Reply]) -> float:
    """Measured from the first request to the last answer, so it includes the prefill."""
    seconds = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    return seconds / sum(reply.new_tokens for reply in replies)


def first_token_seconds(replies: Sequence[Reply]) -> list[float]:
    return [reply.arrivals[0] - reply.sent for reply in replies if reply.arrivals]


def latencies(replies: Sequence[Reply]) -> dict[str, float]:
    """Time to first token, and between tokens.

    The 99th percentile is not interpolated, so of fewer than 100 samples it is the longest.
    """
    gaps = [b - a for reply in replies for a, b in itertools.pairwise(reply.arrivals)]
    figures: dict[str, float] = {}
    for name, seconds in (("first token", first_token_seconds(replies)), ("between", gaps)):
        if seconds:
            figures[f"{name}: samples"] = len(seconds)
            figures[f"{name}: median, ms"] = 1e3 * statistics.median(seconds)
            rank = math.ceil(99 * len(seconds) / 100)
            figures[f"{name}: 99%, ms"] = 1e3 * sorted(seconds)[rank - 1]
    return figures
