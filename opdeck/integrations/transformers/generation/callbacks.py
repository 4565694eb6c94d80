"""transformers' logits processors and stopping criteria, with the same results at less cost."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    StoppingCriteria,
    StoppingCriteriaList,
    SuppressTokensAtBeginLogitsProcessor,
    TopPLogitsWarper,
)

from opdeck.graphs.guards.trace import is_library_function
from opdeck.inject.decode.sampling import Processor, ban_repeats, banning, keep_top_p


def _stock_name(callback: object) -> str:
    """Its class's name if that is transformers' and is not patched, or else an empty string."""
    kind = type(callback)
    is_stock = kind.__module__.startswith("transformers.") and is_library_function(kind.__call__)
    return kind.__name__ if is_stock else ""


def is_self_contained(callback: object) -> bool:
    """Whether it is transformers' own, and holds no function or model of the caller's."""
    return bool(_stock_name(callback)) and not any(map(callable, vars(callback).values()))


def is_stock_streamer(streamer: object) -> bool:
    """Whether it only decodes each token, and prints or queues the text."""
    methods = (getattr(streamer, name, None) for name in ("put", "on_finalized_text"))
    return all(map(is_library_function, methods))


def fast_processors(processors: LogitsProcessorList, may_change: bool) -> Processor:
    """transformers' list as one function. If it `may_change`, it is read anew at each token."""
    if may_change:
        return partial(_process_anew, processors)
    fast: list[Processor] = []

    def process(ids: Tensor, scores: Tensor) -> Tensor:
        if not fast:
            fast.extend(fast_processor(processor, scores) for processor in processors)
        for processor in fast:
            scores = processor(ids, scores)
        return scores

    return process


def _process_anew(processors: LogitsProcessorList, ids: Tensor, scores: Tensor) -> Tensor:
    """Through the list's own call, which checks the signatures of the caller's processors."""
    fast = type(processors)(fast_processor(processor, scores) for processor in processors)
    return fast(ids, scores)


def fast_processor(stock: LogitsProcessor, scores: Tensor) -> Processor:
    """A processor with the same results, for scores like these."""
    match _stock_name(stock):
        case "MinLengthLogitsProcessor":
            return banning(stock.eos_token_id, scores, range(stock.min_length))
        case "MinNewTokensLengthLogitsProcessor":
            end = stock.prompt_length_to_skip + stock.min_new_tokens
            return banning(stock.eos_token_id, scores, range(end))
        case "SuppressTokensLogitsProcessor":
            return banning(stock.suppress_tokens, scores, range(2**62))
        case "SuppressTokensAtBeginLogitsProcessor":
            return _with_shortcut(stock, _unless_at_the_beginning)
        case "NoRepeatNGramLogitsProcessor":
            return _with_shortcut(stock, _no_repeats)
        case "TopPLogitsWarper":
            return _with_shortcut(stock, _top_p)
    return stock


def _with_shortcut(stock: LogitsProcessor, shortcut: Callable[..., Tensor | None]) -> Processor:
    """Where the shortcut gives None, the stock processor runs."""

    def process(ids: Tensor, scores: Tensor) -> Tensor:
        processed = shortcut(stock, ids, scores)
        return stock(ids, scores) if processed is None else processed

    return process


def _unless_at_the_beginning(
    stock: SuppressTokensAtBeginLogitsProcessor, ids: Tensor, scores: Tensor
) -> Tensor | None:
    return None if ids.shape[1] == stock.begin_index else scores


def _no_repeats(stock: NoRepeatNGramLogitsProcessor, ids: Tensor, scores: Tensor) -> Tensor | None:
    return ban_repeats(ids, scores, stock.ngram_size)


def _top_p(stock: TopPLogitsWarper, ids: Tensor, scores: Tensor) -> Tensor | None:
    if stock.filter_value != -torch.inf:
        return None
    return keep_top_p(scores, stock.top_p, stock.min_tokens_to_keep)


def has_end_token(criteria: StoppingCriteriaList) -> bool:
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)


class Stopping:
    """Tracks on the host which sequences have ended.

    The usual criteria are evaluated there directly. If they `may_change`, all are called instead.
    """

    def __init__(
        self, criteria: StoppingCriteriaList, batch: int, pad: Tensor | None, may_change: bool
    ) -> None:
        self.ended = [False] * batch
        self._pad = pad if has_end_token(criteria) else None
        self._ended_on_device: Tensor | None = None
        self.limit = math.inf  # the length at which the last step, or a warning, comes
        self._stop_tokens: set[int] = set()
        self._others: list[tuple[int, StoppingCriteria]] = []  # each from that length on
        if may_change:
            self._others.append((0, criteria))
            return
        for criterion in criteria:
            if (name := _stock_name(criterion)) == "EosTokenCriteria":
                self._stop_tokens.update(criterion.eos_token_id.flatten().tolist())
            elif name == "MaxLengthCriteria":
                limits = (criterion.max_length, criterion.max_position_embeddings)
                self._others.append((start := min(n for n in limits if n is not None), criterion))
                self.limit = min(self.limit, start)
            else:
                self._others.append((0, criterion))

    @property
    def depends_on_tokens(self) -> bool:
        """Whether the host must read the tokens. Otherwise only their number ends a sequence."""
        return bool(self._stop_tokens) or any(start == 0 for start, _ in self._others)

    def padded(self, tokens: Tensor) -> Tensor:
        """Replaces the tokens of the sequences that have ended by the pad token."""
        if self._pad is None or not any(self.ended):
            return tokens
        if self._ended_on_device is None:  # a copy to the device waits for it, so it is kept
            self._ended_on_device = torch.tensor(self.ended, device=tokens.device)
            self._pad = self._pad.to(tokens.device)
        return self._pad.where(self._ended_on_device, tokens)

    def ask(self, ids: Tensor, scores: tuple[Tensor, ...] | None) -> list[Tensor]:
        """Calls the criteria. `is_over` takes their results."""
        results = []
        for start, criterion in self._others:
            if ids.shape[1] >= start:
                results.append(torch.as_tensor(criterion(ids, scores), dtype=torch.bool))
        return results

    def is_over(self, tokens: Tensor, *results: Tensor) -> bool:
        rows = [self.ended]
        if self._stop_tokens:
            rows.append([token in self._stop_tokens for token in tokens.tolist()])
        for result in results:
            rows.append(result.expand(len(tokens)).tolist())
        ended = list(map(any, zip(*rows, strict=True)))
        if ended != self.ended:
            self.ended, self._ended_on_device = ended, None
        return all(ended)
