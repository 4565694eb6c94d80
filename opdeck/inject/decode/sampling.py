"""Chooses the same tokens as transformers' code, bit for bit, in fewer passes over the scores."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from opdeck.graphs.capture_state import device_capture_lock
from opdeck.graphs.modes import may_replay

Processor = Callable[[Tensor, Tensor], Tensor]  # from the ids so far and the scores, to scores


def choose(scores: Tensor, sample: bool) -> Tensor:
    """One token for each row of the scores: a sample, or else the likeliest."""
    if sample and scores.is_cpu:
        return draw(scores.softmax(-1))
    if sample:
        with device_capture_lock:  # another thread's capture may hold the generator
            return torch.multinomial(scores.softmax(-1), 1)[:, 0]
    if _suits_numpy(scores):  # torch's is not vectorized
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


def draw(weights: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """`torch.multinomial` of one token for each row, on the CPU. It uses the generator alike."""
    is_plain = _suits_numpy(weights) and may_replay() and _race_matches_multinomial()
    if is_plain and not weights.sum().isnan():  # for which torch has the error
        return _exponential_race(weights, generator)
    return torch.multinomial(weights, 1, generator=generator)[:, 0]


def _exponential_race(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """torch's algorithm, with vectorized logarithms: the largest weight / Exp(1) wins."""
    uniform = weights.new_empty(weights.shape, dtype=torch.float64).uniform_(generator=generator)
    waits = uniform.neg_().log1p_().neg_().float()
    return torch.from_numpy(torch.div(weights, waits, out=waits).numpy().argmax(-1))


@cache
def _race_matches_multinomial() -> bool:
    """Some builds of torch draw exponential numbers in another way."""
    ours, theirs = (torch.Generator("cpu").manual_seed(0) for _ in range(2))
    weights = torch.ones(8, 300, dtype=torch.float32, device="cpu")
    expected = torch.multinomial(weights, 1, generator=theirs)[:, 0]
    is_same = torch.equal(_exponential_race(weights, ours), expected)
    return is_same and torch.equal(ours.get_state(), theirs.get_state())


def banning(tokens: Tensor, like: Tensor, lengths: range) -> Processor:
    """A processor that bans these tokens while the sequences have one of these lengths."""
    tokens = tokens[(tokens >= 0) & (tokens < like.shape[-1])].to(like.device, torch.long)

    def ban(ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] in lengths:
            return scores.index_fill(1, tokens, -torch.inf)
        return scores.clone()  # the next processor may write to it

    return ban


def ban_repeats(ids: Tensor, scores: Tensor, size: int) -> Tensor | None:
    """Bans each token that would repeat an n-gram of `size` tokens.

    Returns None for inputs that it leaves to transformers' processor.
    """
    runs = ids.shape[1] - size + 1
    if runs < 1 or not (_suits_numpy(scores) and ids.is_cpu and len(ids) == len(scores)):
        return None
    tokens = ids.numpy()
    starts_alike = ids.new_ones(len(ids), runs, dtype=torch.bool).numpy()
    for offset in range(size - 1):
        starts_alike &= tokens[:, offset : offset + runs] == tokens[:, runs + offset, None]
    rows, starts = starts_alike.nonzero()
    banned = tokens[rows, starts + size - 1]
    if ((banned < 0) | (banned >= scores.shape[1])).any():
        return None
    allowed = scores.clone()
    allowed.numpy()[rows, banned] = -torch.inf
    return allowed


def keep_top_p(scores: Tensor, top_p: float, fewest: int) -> Tensor | None:
    """Top-p filtering that sorts only the values, which is much faster than with their indices.

    Returns None if equal scores straddle the threshold, since their indices then decide.
    """
    if not _suits_numpy(scores):
        return None
    ordered = scores.clone(memory_format=torch.contiguous_format)
    ordered.numpy().sort()
    dropped = (ordered.softmax(-1).cumsum(-1) <= 1 - top_p).sum(-1, keepdim=True)
    dropped.clamp_(max=max(scores.shape[-1] - fewest, 0))
    least = ordered.gather(1, dropped)
    is_clear = (dropped == 0) | (ordered.gather(1, (dropped - 1).clamp_(min=0)) < least)
    return scores.masked_fill(scores < least, -torch.inf) if is_clear.all() else None


def _suits_numpy(scores: Tensor) -> bool:
    return scores.is_cpu and scores.dtype is torch.float32 and not scores.requires_grad
