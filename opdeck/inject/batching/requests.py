"""What a batcher is asked for, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opdeck.inject.decode.sampling import Processor

Finish = Literal["stop", "length"]  # by an end token or another criterion; by its number of tokens


class ContextError(ValueError):
    """A request needs more tokens than the context has."""


@dataclass(frozen=True)
class Request:
    """It gets the tokens that `generate` gives for its prompt alone, after `manual_seed(seed)`."""

    prompt: Sequence[int]
    max_new_tokens: int | None = None  # by default, as many as the context has room for
    settings: Mapping[str, object] = field(default_factory=dict)  # other keywords of `generate`
    seed: int | None = None  # by default it draws from torch's global generator
    adapter: str | None = None
    top_logprobs: int | None = None  # with a number, each token has its log-probability
    # Each runs once for each token, on `[1, length]` ids and `[1, vocabulary]` scores, before the
    # temperature and the filters of sampling.
    processors: Sequence[Processor] = ()
    logprobs_follow_processors: bool = False  # and so are those that its tokens are drawn with


class Token(NamedTuple):
    """By default, log-probabilities are the model's own, before any processor."""

    id: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens, best first


class Update(NamedTuple):
    """A request's next token, or else the error that has ended it. An end token counts as one."""

    ticket: int
    token: Token | None
    finish: Finish | None = None  # set with its last token
    error: Exception | None = None
    cached_tokens: int = 0  # of its prompt, which were not computed again


@dataclass(frozen=True)
class Limits:
    """Those that are None follow from the model, the device and its free memory."""

    max_batch: int | None = None  # requests that decode together; the others wait
    context: int | None = None  # a request's prompt and new tokens
    cache_tokens: int | None = None  # of all requests and cached prefixes
    chunk_tokens: int | None = None  # of prompts, between two steps of the others
    page_tokens: int = 64

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a whole number above zero, not {value!r}")


class Load(NamedTuple):
    """How busy a batcher is: its requests, and the tokens in its KV cache."""

    running: int
    waiting: int
    tokens_in_use: int  # in whole pages, as are the next
    tokens_cached: int  # of prefixes that no request is using
    cache_tokens: int
