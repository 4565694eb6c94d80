"""Finds out whether a model gives the same logits on pages as on its own cache, and how far.

A model fails the trial, and then serves each request on a cache of its own, if:

- its own code computes on the cache, as latent attention and BLOOM's attention do;
- it has cross-attention;
- it takes positions from the cache's length, as the decoders of BART and Whisper do;
- a prompt's tokens see later ones, as in PaliGemma;
- its keys and values have different dtypes, as Llama's do under autocast;
- the device compiles a program for each set of shapes.

A single request leaves the pages when it grows past a switch in the model's code, such as
LongRoPE's original length, 8,191 tokens in Llama 4, or the model's last position. A model that
keeps state outside its cache, as RecurrentGemma does, serves only one request at a time.
"""

import bisect
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.devices import is_eager
from opdeck._utils.errors import is_interruption
from opdeck.accelerator.errors import describe
from opdeck.graphs.capture import CaptureError
from opdeck.inject.batching.paged_kv import AttentionSpan, Inputs, PagedPass, PagingError
from opdeck.integrations.transformers.generation.kv_cache.contents import contents_of
from opdeck.integrations.transformers.generation.loop import prefill
from opdeck.integrations.transformers.generation.steps import Steps
from opdeck.ops.paged_attention.functions import has_paged_kernel

from .layout import CacheLayout
from .served import NO_MINIMUM, ServedModel

_PAGE_TOKENS = 16  # each of the trial's sequences has one page
_FIRST_PROMPT, _SECOND_PROMPT, _STEPS = 7, 4, 2
# The relative errors allowed: between the same kernels on the same shapes, and between others,
# whose rounding may change an int8 code.
_SAME, _CLOSE = 1e-5, 0.1


class Findings(NamedTuple):
    layout: CacheLayout | str  # or why the model's cache cannot be paged
    token_bytes: int
    state_bytes: int
    can_interleave: bool  # a model that keeps state outside its cache serves one request at a time


class _OwnRun:
    """One sequence on the model's own cache. `logits` are those after its prompt and each step."""

    def __init__(self, served: ServedModel, length: int) -> None:
        # From the middle of the vocabulary, where few tokens are special.
        first = served.vocabulary // 3 + length
        self.tokens = [(first + 3 * at) % served.vocabulary for at in range(length + _STEPS)]
        call = served.prepare(self.tokens[:length], _STEPS + 1, {"do_sample": False, **NO_MINIMUM})
        self.steps, logits = prefill(call, is_cache_shared=False)
        self.logits, self._ids, self._later = [logits], call.ids, self.tokens[length:]

    def step(self) -> "_OwnRun":
        token = self._ids.new_tensor([[self._later.pop(0)]])
        self._ids = torch.cat([self._ids, token], 1)
        self.steps.prepare(self._ids)
        self.logits.append(self.steps.take()[:, -1])
        return self


def examine(served: ServedModel, positions: int) -> Findings:
    """Runs the trial, for sequences of up to so many `positions`."""
    first = _OwnRun(served, _FIRST_PROMPT).step().step()
    second = _OwnRun(served, _SECOND_PROMPT).step()
    token_bytes, state_bytes = served.ranks.max(*_cache_bytes(first.steps))  # by their heads
    try:
        if not is_eager(served.device.type):
            raise PagingError(f"{served.device.type} compiles a program for each set of shapes")
        with served.ranks.together(has_collectives=False):
            trial = _PagedTrial(served, first, second, positions)
        layout = trial.run()
        return Findings(layout, token_bytes, state_bytes, can_interleave=True)
    except (PagingError, CaptureError) as error:
        reason = str(error)
    except Exception as error:  # the model's own code may raise anything at what it is given
        if is_interruption(error):
            raise
        reason = f"its code fails on pages: {describe(error)}"
    again = _OwnRun(served, _FIRST_PROMPT)
    _OwnRun(served, _SECOND_PROMPT).step()
    can_interleave = served.ranks.all(torch.equal(again.step().logits[1], first.logits[1]))
    return Findings(reason, token_bytes, state_bytes, can_interleave)


def _cache_bytes(steps: Steps) -> tuple[int, int]:
    if steps.cache is None:
        return 0, 0
    found = contents_of(steps.cache)
    by_token = [heads for layer in found.layers.values() for heads in (layer.keys, layer.values)]
    token_bytes = sum(t.nbytes // t.shape[-2] for t in (*by_token, *found.memory.values()))
    return token_bytes, sum(tensor.nbytes for tensor in found.fixed.values())


class _Row(NamedTuple):
    tokens: list[int]
    start: int  # the index of the first of them in its sequence
    page: int
    position: int | None = None  # by default `start`


class _PagedTrial:
    def __init__(
        self, served: ServedModel, first: _OwnRun, second: _OwnRun, positions: int
    ) -> None:
        self._served, self._first, self._second, self._positions = served, first, second, positions
        self._layout = CacheLayout(first.steps)
        self._layers = self._layout.new_pages(3, _PAGE_TOKENS)
        has_same_kernels = served.device.type == "cpu" and has_paged_kernel("cpu")
        self._same = _SAME if has_same_kernels else _CLOSE

    def run(self) -> CacheLayout:
        """The ranks agree on each result, since it decides which passes follow."""
        layout, ranks = self._layout, self._served.ranks
        self._require_per_row_lengths()
        with ranks.together():
            self._find_spans()
        with ranks.together(has_collectives=False):
            state = self._compare_steps()
        layout.longest = self._find_longest(state)
        layout.can_resume = self._can_resume()
        return layout

    def _fresh(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self._layout.initial_state]

    def _inputs(self, rows: list[_Row]) -> Inputs:
        def column(numbers: list[int]) -> Tensor:
            return torch.tensor(numbers, device=self._served.device)[:, None]

        tokens = torch.tensor([row.tokens for row in rows], device=self._served.device)
        offsets = torch.arange(tokens.shape[1], device=tokens.device)
        indices = column([row.start for row in rows]) + offsets
        positions = column([row.position or row.start for row in rows]) + offsets
        table = column([row.page for row in rows])
        return Inputs(tokens, positions, indices, table * _PAGE_TOKENS + indices, table)

    def _logits(self, rows: list[_Row], state: list[Tensor], length: int = 0) -> Tensor:
        """`length` is what the cache tells the model's code."""
        with self._served.ranks.together():
            current = PagedPass(self._inputs(rows))
            return self._layout.run(self._served.model, current, self._layers, state, length)

    def _require_per_row_lengths(self) -> None:
        """Fails a model whose logits depend on the length that the cache reports.

        This comes first, since a large length could be past such a model's table of positions.
        """
        rows = [_Row(self._first.tokens[:3], 0, 0)]
        logits = (self._logits(rows, self._fresh(), length) for length in (0, 1))
        if not self._served.ranks.all(torch.equal(*logits)):
            raise PagingError("it takes one length for all the sequences in its cache")

    def _find_spans(self) -> None:
        """Reads each layer's span from the model's masks for the last three positions."""
        layout, model, past = self._layout, self._served.model, self._positions - 3
        current = PagedPass(self._inputs([_Row(self._first.tokens[:3], 0, 0, past)]), masks=[])
        layout.run(model, current, self._layers, self._fresh(), masked_past=past)
        for at, (layer, window) in enumerate(zip(self._layers, layout.windows, strict=True)):
            masks = [mask for each, mask in current.masks or () if each is layer]
            spans = {_span_of(mask, window, self._positions) for mask in masks}
            if len(spans) > 1:
                raise PagingError("layers that share their keys see different tokens")
            layout.spans[at] = layer.span = spans.pop() if spans else AttentionSpan()

    def _compare_steps(self) -> list[Tensor]:
        """Compares prefills and steps with the model's own. Returns both sequences' state after."""
        first, second = self._first, self._second
        states = self._fresh(), self._fresh()
        prompt = self._logits([_Row(first.tokens[:_FIRST_PROMPT], 0, 0)], states[0])
        self._logits([_Row(second.tokens[:_SECOND_PROMPT], 0, 1)], states[1])
        alone = self._logits([_step_of(first, _FIRST_PROMPT, 0)], states[0])
        both = [torch.cat(pair) for pair in zip(*states, strict=True)]
        rows = [_step_of(first, _FIRST_PROMPT + 1, 0), _step_of(second, _SECOND_PROMPT, 1)]
        together = self._logits(rows, both)
        for actual, expected, tolerance in (
            (prompt, first.logits[0], self._same),
            (alone, first.logits[1], self._same),
            (together[:1], first.logits[2], _CLOSE),
            (together[1:], second.logits[1], _CLOSE),
        ):
            if not _is_within(actual, expected, tolerance):
                raise PagingError("its logits on pages differ from those on its own cache")
        return both

    def _find_longest(self, state: list[Tensor]) -> int:
        """The position from which one sequence changes the logits of another in its batch.

        Rotary scaling may switch for a whole batch, by the furthest position in it. Llama 4 scales
        its queries by the cache's length, from some length on. The far sequence here sees only its
        own token, and so computes the same at any position.
        """

        def beside(position: int) -> Tensor:
            own = _step_of(self._first, _FIRST_PROMPT + 1, 0)
            rows = [own, _Row(own.tokens, 0, 2, position)]
            return self._logits(rows, [tensor.clone() for tensor in state], position)[0]

        near = beside(0)

        def disturbs(position: int) -> bool:
            return not self._served.ranks.all(torch.equal(beside(position), near))

        if not disturbs(self._positions - 1):
            return self._positions
        longest = bisect.bisect_left(range(self._positions), True, key=disturbs)
        if longest <= _FIRST_PROMPT + _STEPS:
            raise PagingError("a sequence's logits depend on the others in its batch")
        return longest

    def _can_resume(self) -> bool:
        """Whether a prompt can come in chunks. Some models restart their recurrence at each."""
        prompt, state = self._first.tokens[:_FIRST_PROMPT], self._fresh()
        self._logits([_Row(prompt[:4], 0, 2)], state)
        rest, names = [_Row(prompt[4:], 4, 2)], self._layout.state_names
        logits = self._logits(rest, [tensor.clone() for tensor in state])
        for name in dict.fromkeys(names):
            changed = [
                t + 100 if n == name else t.clone() for n, t in zip(names, state, strict=True)
            ]
            if not self._served.ranks.all(not torch.equal(self._logits(rest, changed), logits)):
                return False
        return self._served.ranks.all(_is_within(logits, self._first.logits[0], _CLOSE))


def _step_of(run: _OwnRun, index: int, page: int) -> _Row:
    return _Row([run.tokens[index]], index, page)


def _is_within(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Logits of tokens that the model rules out may be infinite."""
    ours, theirs = (t.float().nan_to_num(torch.nan, 0, 0) for t in (actual, expected))
    theirs = theirs.masked_fill(is_ruled_out := theirs < -1e4, 0)
    return bool((ours.masked_fill(is_ruled_out, 0) - theirs).norm() <= tolerance * theirs.norm())


def _span_of(mask: Tensor | None, kept: int | None, tokens: int) -> AttentionSpan:
    """The span that explains the last three tokens' mask, in a layer that caches `kept` tokens."""
    count = 3 if mask is None else mask.shape[-2]  # a layer may attend for the last alone
    queries, keys = torch.arange(tokens - count, tokens)[:, None], torch.arange(tokens)
    if mask is None:
        is_seen = keys <= queries
    elif mask.dtype is torch.bool:
        is_seen = mask.cpu()
    else:
        is_seen = (mask == 0).cpu()
        if not (is_seen | (mask <= torch.finfo(mask.dtype).min).cpu()).all():
            raise PagingError("its mask adds to the scores")
    width = int(is_seen.flatten(0, -2)[-1].sum())
    candidates = [AttentionSpan(window=width)] if kept is None or width <= kept else []
    if kept is None or kept >= tokens:
        candidates.insert(0, AttentionSpan())
    if kept is not None:
        candidates.append(AttentionSpan(chunk=kept))
    for span in candidates:
        if (is_seen == ((keys >= span.starts(queries)) & (keys <= queries))).all():
            return span
    raise PagingError("its mask is not causal, nor a window or a chunk that its cache keeps")
