"""Makes a batcher for a model, and keeps its pages and graphs from call to call."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from opdeck.graphs.modes import may_replay
from opdeck.inject.batch_invariant.float_models import invariant_mode_in_batch
from opdeck.inject.batching.batcher import Batcher
from opdeck.inject.batching.passes import PagedPasses
from opdeck.inject.batching.requests import Limits
from opdeck.inject.batching.sizing import USUAL_SHARE, Sizes, choose_sizes, memory_budget
from opdeck.integrations.peft.switching import AdapterSwitch
from opdeck.integrations.transformers.generation.cache_dtype import take_cache_dtype
from opdeck.integrations.transformers.generation.steps import stated_positions

from .served import ServedModel
from .trial import examine

_USUAL_POSITIONS = 8192  # for a model that states no limit
_MOST_POSITIONS = 1 << 20  # a trial makes a mask of this width


def open_batcher(model: nn.Module, limits: Limits | None = None) -> Batcher:
    """A batcher for an injected model, or for a `PeftModel` around one.

    Nothing may change the model while the batcher serves it.
    """
    switch = AdapterSwitch(model)
    cache_dtype = take_cache_dtype(switch.model, None, {})
    served = ServedModel(switch.model, cache_dtype, switch.names, switch.activate)
    limits = limits or Limits()
    with served.ranks.in_call({"the method": "open_batcher", **vars(limits)}):
        return Batcher(served, *_plan(served, limits))


@dataclass
class _Kept:
    """A batcher's pages and graphs, as they wait in the model's graph cache."""

    key: Hashable
    passes: PagedPasses

    @property
    def nbytes(self) -> int:
        return self.passes.nbytes


@contextlib.contextmanager
def borrowed_batcher(
    served: ServedModel, limits: Limits, needed: int, memory_share: float
) -> Iterator[Batcher]:
    """A batcher for one call. A later call reuses its graphs, but none of its cached prefixes.

    The graphs are kept only if their pages fit in the limit for idle graphs. The context is
    `needed` tokens, or the model's own for 0, or less if the memory has no room for that.
    """
    cache, key = served.graph_cache(), (limits, needed, memory_share, served.cache_dtype)
    kept = cache.take(key) if may_replay() else None
    if not served.ranks.all(kept is not None):
        kept = None
    plan = (kept.passes.sizes, kept.passes) if kept else _plan(served, limits, needed, memory_share)
    batcher, passes = Batcher(served, *plan), plan[1]
    try:
        yield batcher
    finally:
        served.graphs.path = batcher.path
    if isinstance(passes, PagedPasses) and passes.has_graphs and served.graph_cache() is cache:
        cache.put(_Kept(key, passes))


def _has_dynamic_rotation(model: nn.Module) -> bool:
    """No trial can show it: on a GPU, a position that a table lacks ends the process."""
    return any("dynamic" in str(getattr(part, "rope_type", "")) for part in model.modules())


@torch.no_grad()
def _plan(
    served: ServedModel, limits: Limits, needed: int = 0, memory_share: float = USUAL_SHARE
) -> tuple[Sizes, PagedPasses | str]:
    context = limits.context or needed
    positions = stated_positions(served.model) or context or _USUAL_POSITIONS
    positions = min(positions, _MOST_POSITIONS)
    # The eager steps run in the same batch-invariant mode as those on pages, so that they can be
    # equal.
    with served.running(None), invariant_mode_in_batch(served.model)():
        found = examine(served, max(positions, 16))
    if context > positions and _has_dynamic_rotation(served.model):
        reason = "past its last position, its rotary scaling lasts from one step to the next"
        found = found._replace(layout=reason, can_interleave=False)
    if not found.can_interleave:
        limits = replace(limits, max_batch=1)
    sizes = choose_sizes(
        limits,
        served.device,
        memory_budget(served.device, served.group, memory_share),
        positions=needed or positions,
        token_bytes=found.token_bytes,
        state_bytes=found.state_bytes,
    )
    if isinstance(found.layout, str):
        return sizes, found.layout
    return sizes, PagedPasses(found.layout, sizes, served.device, served.ranks)
