"""Chooses each request's tokens by its own settings and seed, and decides when it ends."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.errors import is_interruption
from opdeck.inject.decode.sampling import Processor, choose, draw

from .requests import Finish, Token

NO_TOKEN = -1


class Rules(NamedTuple):
    """What the model's library makes of a request's settings."""

    ids: Tensor  # [1, length]: the prompt, or the start of an encoder-decoder's output
    process: Processor | None
    samples: bool
    end_tokens: frozenset[int]
    is_over: Callable[[Tensor], bool] | None  # by any other criterion


class Sampler:
    def __init__(self, rules: Rules, most_tokens: int, seed: int) -> None:
        self._rules, self._tokens_left = rules, most_tokens
        self._ids = rules.ids
        self._later: list[int] = []  # which few requests ever need as a tensor
        self._generator = torch.Generator("cpu").manual_seed(seed)
        self.is_greedy = rules.process is None and not rules.samples
        self.processed: Tensor | None = None  # the latest scores, if it has processors

    @property
    def ids(self) -> Tensor:
        if self._later:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([self._later])], 1)
            self._later.clear()
        return self._ids

    def choose(self, logits: Tensor) -> Tensor:
        """A token from `[1, vocabulary]` logits.

        It does not synchronize with a device, so there it returns `NO_TOKEN` in place of raising.
        """
        scores = logits.to(torch.float32, copy=True)
        if self._rules.process is not None:
            scores = self.processed = self._rules.process(self.ids, scores)
        if not self._rules.samples:
            return choose(scores, sample=False)
        weights = scores.softmax(-1)
        if weights.is_cpu:
            return draw(weights, self._generator)
        # A device may have no generators, and its `multinomial` ends the process over a NaN.
        sums = weights.cumsum(-1)
        drawn = float(torch.rand((), generator=self._generator, device="cpu"))
        is_past = (sums >= sums[:, -1:] * drawn) & (weights > 0)
        return torch.where(is_past.any(-1), is_past.int().argmax(-1), NO_TOKEN)

    def accept(self, token: int) -> Finish | None:
        rules = self._rules
        self._later.append(token)
        self._tokens_left -= 1
        if token in rules.end_tokens or (rules.is_over is not None and rules.is_over(self.ids)):
            return "stop"
        return None if self._tokens_left else "length"


def choose_tokens(samplers: Sequence[Sampler], logits: Tensor) -> list[int | Exception]:
    """For each row of the logits. One request's error leaves the others alone."""
    tokens = choose(logits.float(), sample=False)
    errors: dict[int, Exception] = {}
    for row, sampler in enumerate(samplers):
        if sampler.is_greedy:
            continue
        try:
            tokens[row : row + 1] = sampler.choose(logits[row : row + 1])
        except Exception as error:
            if is_interruption(error):
                raise
            errors[row] = error
    chosen: list[int | Exception] = []
    for row, token in enumerate(tokens.tolist()):
        if token == NO_TOKEN:
            errors.setdefault(row, RuntimeError("no token has a probability above zero"))
        chosen.append(errors.get(row, token))
    return chosen


def with_logprobs(token: int, logits: Tensor, alternatives: int) -> Token:
    logprobs = logits.float().log_softmax(-1)
    values, ids = logprobs.topk(min(alternatives, len(logprobs)))
    top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Token(token, float(logprobs[token]), top)
