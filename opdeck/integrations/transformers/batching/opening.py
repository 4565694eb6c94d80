"""Makes a batcher for a model, and keeps its pages and graphs from call to call."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from opdeck.inject.batching.batcher import Batcher
from opdeck.inject.batching.passes import PagedPasses
from opdeck.inject.batching.requests import Limits
from opdeck.inject.batching.sizing import Sizes, choose_sizes, memory_budget
from opdeck.integrations.peft.switching import AdapterSwitch

from .served import ServedModel
from .trial import examine

_USUAL_POSITIONS = 8192  # for a model that states no limit
_MOST_POSITIONS = 1 << 20  # a trial makes a mask of this width


def open_batcher(model: nn.Module, limits: Limits | None = None) -> Batcher:
    """For an injected model, or peft's around one. Nothing may change it while this serves it."""
    switch = AdapterSwitch(model)
    served = ServedModel(switch.model, None, switch.names, switch.activate)
    served.activate(None)
    return Batcher(served, *_plan(served, limits or Limits()))


@dataclass
class _Kept:
    """It waits among the model's graphs, under their guard."""

    key: Hashable
    passes: PagedPasses

    @property
    def nbytes(self) -> int:
        return self.passes.nbytes


@contextlib.contextmanager
def borrowed_batcher(served: ServedModel, limits: Limits) -> Iterator[Batcher]:
    """For one call. A later one finds its graphs again, but none of its prefixes."""
    cache, key = served.graph_cache(), (limits, served.cache_dtype)
    kept = cache.take(key)
    if served.group is not None and [0] in served.group.exchange([kept is not None]):
        kept = None
    sizes, passes = (kept.passes.sizes, kept.passes) if kept else _plan(served, limits)
    batcher = Batcher(served, sizes, passes)
    try:
        yield batcher
    finally:
        served.graphs.path = batcher.path
    if isinstance(passes, PagedPasses) and passes.has_graphs and served.graph_cache() is cache:
        cache.put(_Kept(key, passes))


@torch.no_grad()
def _plan(served: ServedModel, limits: Limits) -> tuple[Sizes, PagedPasses | str]:
    config = served.model.config.get_text_config(decoder=True)
    stated = getattr(config, "max_position_embeddings", None)
    has_limit = isinstance(stated, int) and stated > 0
    positions = stated if has_limit else limits.context or _USUAL_POSITIONS
    positions = min(positions, _MOST_POSITIONS)
    found = examine(served, max(positions, 16))
    if not found.can_take_turns:
        limits = replace(limits, max_batch=1)
    sizes = choose_sizes(
        limits,
        served.device,
        memory_budget(served.device, served.group),
        positions=positions,
        token_bytes=found.token_bytes,
        state_bytes=found.state_bytes,
    )
    if isinstance(found.layout, str):
        return sizes, found.layout
    return sizes, PagedPasses(found.layout, sizes, served.device)
