"""Chooses each token as transformers does, to the bit, in fewer passes over the vocabulary."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Processor = Callable[[Tensor, Tensor], Tensor]


def is_transformers(value: object) -> bool:
    return type(value).__module__.startswith("transformers.")


def _stock_name(value: object) -> str:
    return type(value).__name__ if is_transformers(value) else ""


def lean_processor(stock: Any, scores: Tensor) -> Processor:
    """One with the same results, which may write into the scores."""
    match _stock_name(stock):
        case "MinLengthLogitsProcessor":
            return _banning(stock.eos_token_id, scores, range(stock.min_length))
        case "MinNewTokensLengthLogitsProcessor":
            end = stock.prompt_length_to_skip + stock.min_new_tokens
            return _banning(stock.eos_token_id, scores, range(end))
        case "SuppressTokensLogitsProcessor":
            return _banning(stock.suppress_tokens, scores, range(2**62))
        case "TopPLogitsWarper" if scores.is_cpu and stock.filter_value == -torch.inf:
            return partial(_top_p, stock)
    return stock


def _banning(tokens: Tensor, like: Tensor, lengths: range) -> Processor:
    tokens = tokens[(tokens >= 0) & (tokens < like.shape[-1])].to(like.device, torch.long)

    def ban(ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_fill_(1, tokens, -torch.inf) if ids.shape[1] in lengths else scores

    return ban


def _top_p(stock: Any, ids: Tensor, scores: Tensor) -> Tensor:
    """Sorting the values without their places is thirty times as fast."""
    if scores.dtype is not torch.float32:
        return stock(ids, scores)
    ordered = scores.clone(memory_format=torch.contiguous_format)
    ordered.numpy().sort()
    dropped = (ordered.softmax(-1).cumsum(-1) <= 1 - stock.top_p).sum(-1, keepdim=True)
    dropped.clamp_(max=max(scores.shape[-1] - stock.min_tokens_to_keep, 0))
    least = ordered.gather(1, dropped)
    is_clear = (dropped == 0) | (ordered.gather(1, (dropped - 1).clamp_(min=0)) < least)
    # Among equal scores at the edge, the order of torch's own sort decides.
    return scores.masked_fill(scores < least, -torch.inf) if is_clear.all() else stock(ids, scores)


def choose(scores: Tensor, sample: bool) -> Tensor:
    if sample:
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]
    if scores.is_cpu and scores.dtype is torch.float32:  # torch's is not vectorized
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


class Stopping:
    """Which sequences have ended, kept on the host."""

    def __init__(self, criteria: list[Any], batch: int, pad: Tensor | None) -> None:
        self.ended = [False] * batch
        self._pad = pad if any(hasattr(c, "eos_token_id") for c in criteria) else None
        self._stop_tokens: set[int] = set()
        self._others: list[tuple[int, Any]] = []  # and the length from which each has a say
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
