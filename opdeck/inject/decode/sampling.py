"""Chooses each token as transformers does, to the bit, in fewer passes over the vocabulary."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck.graphs.guards.trace import is_library_function

Processor = Callable[[Tensor, Tensor], Tensor]


def _stock_name(callback: Any) -> str:
    """Its class's name, if that is transformers' and does what it was written to do."""
    kind = type(callback)
    is_stock = kind.__module__.startswith("transformers.") and is_library_function(kind.__call__)
    return kind.__name__ if is_stock else ""


def is_self_contained(callback: Any) -> bool:
    """Whether it is transformers' own, and holds no function or model of the caller's."""
    return bool(_stock_name(callback)) and not any(map(callable, vars(callback).values()))


def is_stock_streamer(streamer: Any) -> bool:
    """Whether it only decodes each token, and prints or queues the text."""
    methods = (getattr(streamer, name, None) for name in ("put", "on_finalized_text"))
    return all(map(is_library_function, methods))


def lean_processors(processors: Any, scores: Tensor, may_change: bool) -> Processor:
    """transformers' list as one function. If it `may_change`, it is read anew at each token."""
    if may_change:
        return partial(_process_anew, processors)
    lean = [lean_processor(processor, scores) for processor in processors]

    def process(ids: Tensor, scores: Tensor) -> Tensor:
        for processor in lean:
            scores = processor(ids, scores)
        return scores

    return process


def _process_anew(processors: Any, ids: Tensor, scores: Tensor) -> Tensor:
    """Through the list's own call, which checks the signatures of the caller's processors."""
    lean = type(processors)(lean_processor(processor, scores) for processor in processors)
    return lean(ids, scores)


def lean_processor(stock: Any, scores: Tensor) -> Processor:
    """One with the same results."""
    match _stock_name(stock):
        case "MinLengthLogitsProcessor":
            return _banning(stock.eos_token_id, scores, range(stock.min_length))
        case "MinNewTokensLengthLogitsProcessor":
            end = stock.prompt_length_to_skip + stock.min_new_tokens
            return _banning(stock.eos_token_id, scores, range(end))
        case "SuppressTokensLogitsProcessor":
            return _banning(stock.suppress_tokens, scores, range(2**62))
        case "TopPLogitsWarper":
            return _TopP(stock)
    return stock


def _banning(tokens: Tensor, like: Tensor, lengths: range) -> Processor:
    tokens = tokens[(tokens >= 0) & (tokens < like.shape[-1])].to(like.device, torch.long)

    def ban(ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_fill(1, tokens, -torch.inf) if ids.shape[1] in lengths else scores

    return ban


class _TopP:
    """Sorting the values without their places is thirty times as fast."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        stock = self._stock
        if not _suits_numpy(scores) or stock.filter_value != -torch.inf:
            return stock(ids, scores)
        ordered = scores.clone(memory_format=torch.contiguous_format)
        ordered.numpy().sort()
        dropped = (ordered.softmax(-1).cumsum(-1) <= 1 - stock.top_p).sum(-1, keepdim=True)
        dropped.clamp_(max=max(scores.shape[-1] - stock.min_tokens_to_keep, 0))
        least = ordered.gather(1, dropped)
        is_clear = (dropped == 0) | (ordered.gather(1, (dropped - 1).clamp_(min=0)) < least)
        if not is_clear.all():  # among equal scores at the edge, torch's own sort decides
            return stock(ids, scores)
        return scores.masked_fill(scores < least, -torch.inf)


def _suits_numpy(scores: Tensor) -> bool:
    return scores.is_cpu and scores.dtype is torch.float32 and not scores.requires_grad


def choose(scores: Tensor, sample: bool) -> Tensor:
    if sample:
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]
    if _suits_numpy(scores):  # torch's is not vectorized
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


def has_end_token(criteria: list[Any]) -> bool:
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)


class Stopping:
    """Which sequences have ended, kept on the host. Criteria that `may_change` are all called."""

    def __init__(self, criteria: Any, batch: int, pad: Tensor | None, may_change: bool) -> None:
        self.ended = [False] * batch
        self._pad = pad if has_end_token(criteria) else None
        self._stop_tokens: set[int] = set()
        self._others: list[tuple[int, Any]] = []  # and the length from which each has a say
        if may_change:
            self._others.append((0, criteria))
            return
        for criterion in criteria:
            if (name := _stock_name(criterion)) == "EosTokenCriteria":
                self._stop_tokens.update(criterion.eos_token_id.flatten().tolist())
            elif name == "MaxLengthCriteria":
                limits = (criterion.max_length, criterion.max_position_embeddings)
                self._others.append((min(n for n in limits if n is not None), criterion))
            else:
                self._others.append((0, criterion))

    def padded(self, tokens: Tensor) -> Tensor:
        if self._pad is None or not any(self.ended):
            return tokens
        ended = torch.tensor(self.ended, device=tokens.device)
        return self._pad.to(tokens.device).where(ended, tokens)

    def is_over(self, ids: Tensor, tokens: Tensor, scores: Any) -> bool:
        verdicts = [self.ended, [token in self._stop_tokens for token in tokens.tolist()]]
        for start, criterion in self._others:
            if ids.shape[1] >= start:
                verdict = torch.as_tensor(criterion(ids, scores), dtype=torch.bool)
                verdicts.append(verdict.expand(len(ids)).tolist())
        self.ended = list(map(any, zip(*verdicts, strict=True)))
        return all(self.ended)
