"""The scheduler: it decides which requests run, and whose tokens each pass computes."""

import contextlib
import itertools
import zlib
from collections import deque
from collections.abc import Iterator
from typing import cast, get_args

import torch
from torch import Tensor

from opdeck._utils.errors import is_interruption, without_frames
from opdeck.accelerator.selection import mark_step
from opdeck.parallel.agreement.failures import RanksPartedError

from .pages import PagePool, PageTable
from .passes import PagedPasses
from .prefixes import Prefixes
from .requests import ContextError, Finish, Load, Request, Token, Update
from .sampling import Sampler, choose_tokens, with_logprobs
from .sequences import Sequence
from .served import Served
from .sizing import Sizes

_FINISHES: tuple[Finish | None, ...] = (None, *get_args(Finish))


class Batcher:
    """Call `add` for each request, and `step` until it `is_idle`.

    Requests start in their order, once the batch and the pages have room for them. If the pages run
    out, the latest request is preempted, and later recomputes what was not cached.

    If the model cannot use pages, `passes` is the reason why. Each request then has a KV cache of
    its own, and their steps are interleaved. That also goes for a request that grows too long for
    pages.

    One thread must make all calls but `check`. The ranks of a tensor-parallel model must all make
    the same calls.
    """

    def __init__(self, served: Served, sizes: Sizes, passes: PagedPasses | str) -> None:
        self.limits, self.adapters = sizes.limits, served.adapters
        self._served, self._sizes, self._passes = served, sizes, passes
        self._pool = PagePool(
            first=sizes.padding_pages,
            end=sizes.all_pages,
            size=sizes.page_tokens,
            most_idle=sizes.most_idle_pages,
            most_states=sizes.most_states,
        )
        self._prefixes = None if isinstance(passes, str) else Prefixes(passes, self._pool)
        self._longest_paged = 0 if isinstance(passes, str) else passes.layout.longest
        self._tickets = itertools.count()
        self._sequences: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # the earliest first
        self._prompts: list[Sequence] = []  # those of them that are not decoding yet
        self._is_earliest_next = False
        self._prompt_tokens = 0  # prefilled since the last decoding step
        self._updates: list[Update] = []
        self._history = 0  # a checksum of all that was added and cancelled, which ranks compare

    @property
    def path(self) -> str:
        if isinstance(self._passes, str):
            return f"requests in turn, each on its own cache, since {self._passes}"
        return f"continuous batching, with {self._passes.path}"

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    def load(self) -> Load:
        pool = self._pool
        pages = (pool.total - pool.available, pool.idle, pool.total)
        return Load(len(self._running), len(self._waiting), *(n * pool.size for n in pages))

    def check(self, request: Request) -> None:
        """Raises `ValueError` for a request that could not be served. Any thread may call it."""
        prompt, context, vocabulary = request.prompt, self._sizes.context, self._served.vocabulary
        if not prompt:
            raise ValueError("the prompt is empty")
        new = 1 if request.max_new_tokens is None else request.max_new_tokens
        if new < 1:
            raise ValueError(f"the number of new tokens must be at least 1, not {new}")
        if len(prompt) + new > context:
            raise ContextError(
                f"the prompt's {len(prompt)} tokens and {new} new ones "
                f"are more than the context of {context}"
            )
        if set(map(type, prompt)) != {int} or min(prompt) < 0 or max(prompt) >= vocabulary:
            raise ValueError(
                f"the prompt's tokens must be whole numbers from 0 to {vocabulary - 1}"
            )
        if request.adapter is not None and request.adapter not in self.adapters:
            raise ValueError(f"the model has no adapter {request.adapter!r}")
        if request.seed is not None and not -(2**63) <= request.seed < 2**64:
            raise ValueError("the seed must fit in 64 bits")
        if request.top_logprobs is not None and request.top_logprobs < 0:
            raise ValueError("top_logprobs must not be negative")

    def add(self, request: Request, *, shares_prefixes: bool = True) -> int:
        """Queues a request, and returns the ticket that its updates will carry."""
        self.check(request)
        tokens, new, seed = list(request.prompt), request.max_new_tokens, request.seed
        most = self._sizes.context if new is None else len(tokens) + new
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        ticket = next(self._tickets)
        table = PageTable(self._pool, request.adapter if shares_prefixes else ticket)
        sequence = self._sequences[ticket] = Sequence(ticket, request, tokens, most, seed, table)
        self._waiting.append(sequence)
        self._add_to_history(tokens, most, request.adapter, shares_prefixes)
        return ticket

    def cancel(self, ticket: int) -> None:
        if (sequence := self._sequences.pop(ticket, None)) is None:
            return
        self._add_to_history(ticket)
        if sequence in self._running:
            self._stop(sequence)
        else:
            self._waiting.remove(sequence)

    @torch.no_grad()
    def warm_up(self, batch: int | None = None) -> None:
        """Captures the graphs that requests would otherwise wait for, or that for one `batch`."""
        if not isinstance(self._passes, str):
            with self._in_call(f"warm_up({batch})"):
                self._passes.warm_up(self._served, batch)

    @torch.no_grad()
    def step(self) -> list[Update]:
        """Computes a chunk of one prompt, or else a token for each request that is decoding."""
        with self._in_call("step"):
            self._schedule()
        mark_step(self._served.device)
        updates, self._updates = self._updates, []
        return updates

    def _add_to_history(self, *change: object) -> None:
        if self._served.group is not None:
            self._history = zlib.crc32(repr(change).encode(), self._history)

    def _in_call(self, method: str) -> contextlib.AbstractContextManager[None]:
        compared = {"the method": method, "the checksum of a batcher's requests": self._history}
        return self._served.ranks.in_call(compared)

    def _schedule(self) -> None:
        self._admit()
        is_any_decoding = len(self._running) > len(self._prompts)
        may_prefill = self._prompt_tokens < self._sizes.chunk_tokens or not is_any_decoding
        if self._prompts and may_prefill:
            sequence = self._next_prompt()
            with self._failing_only([sequence]):
                self._prefill(sequence)
        else:
            self._prompt_tokens = 0
            self._decode()

    def _is_paged(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) < self._longest_paged

    def _pages_needed(self, sequence: Sequence) -> int:
        """A request on its own cache cannot be preempted, so it reserves its full length."""
        is_paged = self._is_paged(sequence)
        return sequence.table.pages_needed(
            len(sequence.tokens) if is_paged else sequence.most_tokens
        )

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._sizes.max_batch:
            # Each running request may soon need one more page.
            promised = sum(map(self._pages_needed, self._prompts)) + len(self._running)
            if self._pages_needed(self._waiting[0]) + promised > self._pool.available:
                return
            self._running.append(sequence := self._waiting.popleft())
            self._prompts.append(sequence)
            if not self._is_paged(sequence):
                sequence.table.grow(sequence.most_tokens)

    def _next_prompt(self) -> Sequence:
        """Alternates between the shortest prompt and the earliest, so that neither starves."""
        shortest = min(self._prompts, key=lambda each: len(each.tokens) - each.computed)
        chosen = self._prompts[0] if self._is_earliest_next else shortest
        self._is_earliest_next = chosen is not self._prompts[0]
        return chosen

    def _prefill(self, sequence: Sequence) -> None:
        served, request, length = self._served, sequence.request, len(sequence.tokens)
        new_tokens = sequence.most_tokens - length
        if sequence.sampler is None:
            sequence.sampler = Sampler(served.rules(request, new_tokens), new_tokens, sequence.seed)
        if self._is_paged(sequence):
            assert self._prefixes is not None and not isinstance(self._passes, str)
            end = self._prefixes.next_chunk(sequence)
            if not self._allocate_pages(sequence, end):
                return
            logits = self._passes.prefill(served, sequence, end)
            self._count_pass(end - sequence.computed)
            sequence.computed = end
            self._prefixes.add(sequence)
            if end < length:
                return
        else:
            with served.running(request.adapter):
                own_cache = served.own_cache(request, sequence.tokens, new_tokens)
                logits = own_cache.next_logits(sequence.sampler.ids)
            sequence.own_cache = own_cache
            self._count_pass(length)
        self._prompts.remove(sequence)
        sequence.is_decoding = True
        self._choose([sequence], logits)

    def _count_pass(self, tokens: int) -> None:
        """A short prefill still costs a step's time, so it counts as a minimum of tokens."""
        self._prompt_tokens += max(tokens, self._sizes.chunk_tokens // self._sizes.max_batch)

    def _decode(self) -> None:
        for sequence in list(self._running):
            if sequence.is_decoding and sequence.own_cache is None:
                if self._is_paged(sequence):
                    self._allocate_pages(sequence, len(sequence.tokens))
                else:
                    self._preempt(sequence)
        by_adapter: dict[str | None, list[Sequence]] = {}
        for sequence in [each for each in self._running if each.is_decoding]:
            if sequence.own_cache is None:
                by_adapter.setdefault(sequence.request.adapter, []).append(sequence)
                continue
            with self._failing_only([sequence]):
                assert sequence.sampler is not None
                with self._served.running(sequence.request.adapter):
                    logits = sequence.own_cache.next_logits(sequence.sampler.ids)
                self._choose([sequence], logits)
        for sequences in by_adapter.values():
            with self._failing_only(sequences):
                self._step_together(sequences)

    def _step_together(self, sequences: list[Sequence]) -> None:
        assert self._prefixes is not None and not isinstance(self._passes, str)
        sequences, logits = self._passes.step(self._served, sequences)
        for sequence in sequences:
            sequence.computed += 1
            self._prefixes.add(sequence)
        self._choose(sequences, logits)

    def _allocate_pages(self, sequence: Sequence, tokens: int) -> bool:
        """Preempts the latest requests as needed. False if that included this one."""
        while sequence.table.pages_needed(tokens) > self._pool.available:
            latest = next(each for each in reversed(self._running) if each.own_cache is None)
            self._preempt(latest)
            if latest is sequence:
                return False
        sequence.table.grow(tokens)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self._waiting.appendleft(sequence)

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        if not sequence.is_decoding:
            self._prompts.remove(sequence)
        if sequence.own_cache is not None:
            sequence.own_cache.close()
        elif self._prefixes is not None:
            self._prefixes.add_rest(sequence)
        sequence.table.release()
        sequence.computed, sequence.is_decoding = 0, False
        sequence.state = sequence.own_cache = None

    def _choose(self, sequences: list[Sequence], logits: Tensor) -> None:
        samplers = [sequence.sampler for sequence in sequences if sequence.sampler is not None]
        ranks = self._served.ranks
        tokens = ranks.from_first_rank(choose_tokens(samplers, logits))
        finishes = ranks.from_first_rank(list(map(_accept, samplers, tokens)))
        for row, finish in enumerate(finishes):
            sequence, token = sequences[row], cast(int, tokens[row])
            if isinstance(finish, Exception):
                self._fail(sequence, finish)
                continue
            sequence.tokens.append(token)
            result = _scored(sequence.request, token, logits[row], samplers[row].processed)
            update = Update(sequence.ticket, result, _FINISHES[finish], None, sequence.cached)
            self._updates.append(update)
            if finish:
                self.cancel(sequence.ticket)

    @contextlib.contextmanager
    def _failing_only(self, sequences: list[Sequence]) -> Iterator[None]:
        """An error ends these requests, and no others."""
        try:
            with self._served.ranks.together():
                yield
        except Exception as error:
            if is_interruption(error) or isinstance(error, RanksPartedError):
                raise
            for sequence in sequences:
                self._fail(sequence, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if sequence.ticket in self._sequences:
            self.cancel(sequence.ticket)
            self._updates.append(Update(sequence.ticket, None, error=without_frames(error)))


def _accept(sampler: Sampler, token: int | Exception) -> int | Exception:
    """Adds the token, and returns the index in `_FINISHES` that the ranks can exchange."""
    if isinstance(token, Exception):
        return token
    try:
        return _FINISHES.index(sampler.accept(token))
    except Exception as error:  # of the request's own stopping criteria
        if is_interruption(error):
            raise
        return error


def _scored(request: Request, token: int, logits: Tensor, processed: Tensor | None) -> Token:
    if request.top_logprobs is None:
        return Token(token)
    if request.logprobs_follow_processors and processed is not None:
        logits = processed[0]
    return with_logprobs(token, logits, request.top_logprobs)
