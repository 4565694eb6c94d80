"""One call of `generate_batch`, whose prompts are all there from the start."""

import time
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from opdeck.inject.batching.batcher import Batcher
from opdeck.inject.batching.requests import Limits, Request, Update
from opdeck.inject.batching.sizing import USUAL_SHARE, usual_batch
from opdeck.integrations.transformers.generation.steps import stated_positions
from opdeck.parallel.agreement.calls import leaves_of
from opdeck.parallel.extension import CallConventions

from .opening import borrowed_batcher
from .served import ONE_SEQUENCE, ServedModel

# Limits are rounded up to these, or to a power of two, so that like calls share their graphs.
_LEAST_BATCH, _LEAST_CONTEXT = 8, 256


class BatchCall:
    """`outputs` has transformers' keys, in its order: a prompt's other sequences come first."""

    def __init__(
        self,
        inputs: Sequence[Sequence[int]],
        mask: Tensor | Sequence[Sequence[int]] | None,
        settings: dict[str, Any],
        batching: ContinuousBatchingConfig,
    ) -> None:
        new = settings.get("max_new_tokens")
        self._batching, self._new_tokens = batching, None if new is None else int(new)
        own = {name: value for name, value in settings.items() if name not in ONE_SEQUENCE}
        wanted = 0 if batching.return_logprobs else None
        self._template = Request(
            [0], self._new_tokens, own, top_logprobs=wanted, logprobs_follow_processors=True
        )
        generator = None
        if batching.seed is not None:
            generator = torch.Generator("cpu").manual_seed(batching.seed)
        children = [f"__child#{n}" for n in range((settings.get("num_return_sequences") or 1) - 1)]
        self.outputs: dict[str, GenerationOutput] = {}
        self._requests: dict[str, Request] = {}
        prompts = list(map(_as_list, inputs))
        unmasked = prompts if mask is None else _without_masked(prompts, mask)
        for at, (prompt, tokens) in enumerate(zip(prompts, unmasked, strict=True)):
            for name in (f"req_{at}{suffix}" for suffix in (*children, "")):
                seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
                self._requests[name] = replace(self._template, prompt=tokens, seed=seed)
                self.outputs[name] = GenerationOutput(name, list(prompt))

    @property
    def compared(self) -> dict[str, object]:
        """The values that must be equal on all ranks of a tensor-parallel model."""
        prompts = repr([request.prompt for request in self._requests.values()]).encode()
        settings = leaves_of({**self._template.settings, **vars(self._batching)}, CallConventions())
        return {"the checksum of the inputs": zlib.crc32(prompts), **settings}

    def run(
        self, served: ServedModel, has_timestamps: bool, has_bar: bool, warms_up: bool
    ) -> dict[str, GenerationOutput]:
        # Invalid settings raise here, rather than failing each request.
        served.rules(self._template, 1 << 20 if self._new_tokens is None else self._new_tokens)
        count, share = len(self.outputs), self._batching.max_memory_percent or USUAL_SHARE
        for output in self.outputs.values():
            output.timestamps = [] if has_timestamps else None
        with (
            borrowed_batcher(served, self._limits(served), self._context(served), share) as batcher,
            tqdm(
                total=count, disable=not has_bar, desc=f"Solving {count} requests", unit="request"
            ) as bar,
        ):
            waiting = self._add_all(batcher)
            bar.update(count - len(waiting))
            # Capture even for one token, since only a kept graph spares the next call the trial.
            if warms_up and waiting:
                batcher.warm_up(len(waiting))
            while not batcher.is_idle:
                started = time.perf_counter()
                for update in batcher.step():
                    _record(output := waiting[update.ticket], update, started)
                    count_so_far = len(output.generated_tokens)
                    if update.finish == "length" and count_so_far < (self._new_tokens or 0):
                        output.status = RequestStatus.FAILED
                        output.error = f"the cache was full after {count_so_far} new tokens"
                    bar.update(output.is_finished())
        if failed := [output for output in self.outputs.values() if output.error is not None]:
            first = f"{failed[0].request_id}: {failed[0].error}"
            warnings.warn(
                f"{len(failed)} of {count} requests failed, the first being {first}", stacklevel=4
            )
        return self.outputs

    def _limits(self, served: ServedModel) -> Limits:
        batching = self._batching
        batch = min(
            _rounded(len(self.outputs), _LEAST_BATCH),
            batching.max_requests_per_batch or usual_batch(served.device),
        )
        if chunk := batching.max_batch_tokens:
            batch = min(batch, chunk)
        name = "page_size" if hasattr(batching, "page_size") else "block_size"  # in 5.17
        size = getattr(batching, name)
        tokens = batching.num_blocks and batching.num_blocks * size
        if size == getattr(ContinuousBatchingConfig, name):  # which suits another kernel
            size = Limits.page_tokens
        return Limits(batch, cache_tokens=tokens, chunk_tokens=chunk, page_tokens=size)

    def _context(self, served: ServedModel) -> int:
        """The context to ask for, or 0 for the model's own. It is never rounded past that."""
        longest = max(len(request.prompt) for request in self._requests.values())
        stated = stated_positions(served.model)
        if self._new_tokens is None:
            return 0
        needed = longest + self._new_tokens
        rounded = _rounded(needed, _LEAST_CONTEXT)
        return min(rounded, stated) if stated is not None and needed <= stated else rounded

    def _add_all(self, batcher: Batcher) -> dict[int, GenerationOutput]:
        by_ticket, shares = {}, self._batching.allow_block_sharing
        for name, request in self._requests.items():
            if len(request.prompt) + (self._new_tokens or 0) > (batcher.limits.context or 0):
                request = replace(request, max_new_tokens=None)  # it may well end before that
            try:
                by_ticket[batcher.add(request, shares_prefixes=shares)] = self.outputs[name]
            except ValueError as error:
                _record(self.outputs[name], Update(-1, None, error=error), time.perf_counter())
        return by_ticket


def _as_list(row: Sequence[int] | Tensor) -> list[int]:
    if row is not None and not isinstance(row, str):
        numbers = torch.as_tensor(row, device="cpu")
        if numbers.dim():
            return numbers.tolist()
    raise TypeError(f"generate_batch takes a list of token ids for each prompt, not {row!r:.40}")


def _without_masked(
    prompts: list[list[int]], mask: Tensor | Sequence[Sequence[int]]
) -> list[list[int]]:
    if torch.is_tensor(mask):
        mask = torch.atleast_2d(mask)
    rows = [torch.as_tensor(row, device="cpu") for row in mask]
    if [row.shape for row in rows] != [(len(prompt),) for prompt in prompts]:
        raise ValueError("attention_mask must have one value for each token of each prompt")
    return [list(compress(prompt, row.tolist())) for prompt, row in zip(prompts, rows, strict=True)]


def _rounded(number: int, least: int) -> int:
    return max(1 << (number - 1).bit_length(), least)


def _record(output: GenerationOutput, update: Update, step_start: float) -> None:
    now = time.perf_counter()
    if output.status == RequestStatus.PENDING:
        output.status, output.lifespan = RequestStatus.DECODING, (step_start, -1)
    if update.token is None:
        output.status, output.error = RequestStatus.FAILED, str(update.error)
    else:
        output.generated_tokens.append(update.token.id)
        if update.token.logprob is not None:
            output.logprobs.append(update.token.logprob)
        if output.timestamps is not None:
            output.timestamps.append(now)
        if update.finish is not None:
            output.status = RequestStatus.FINISHED
    if output.is_finished():
        output.lifespan = (output.lifespan[0], now)
