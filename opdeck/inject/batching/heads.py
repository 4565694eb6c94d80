"""A layer's keys and values in pages, as the model's code sees them in one pass."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.torch_internals import make_wrapper
from opdeck.graphs.narrow_heads import CachedHeads
from opdeck.ops.paged_attention import paged_attention
from opdeck.ops.paged_attention.operators import write_pages_


class PagingError(RuntimeError):
    """The model's code needs something of its cache that pages cannot give."""


class Reach(NamedTuple):
    """How far back a query sees: to the first token, through a window, or within its chunk."""

    window: int | None = None
    chunk: int | None = None

    def starts(self, places: Tensor) -> Tensor:
        if self.window is not None:
            return (places - (self.window - 1)).clamp(min=0)
        return torch.zeros_like(places) if self.chunk is None else places - places % self.chunk


class Inputs(NamedTuple):
    """Those of one pass. All but the table are `[sequences, tokens]`."""

    tokens: Tensor
    positions: Tensor  # for the model
    places: Tensor  # in the sequence's pages; only a trial has other positions
    slots: Tensor  # the same, counted through all pages
    table: Tensor


@dataclass
class LayerPages:
    """Each is `[pages, heads, page_tokens, width]`."""

    keys: Tensor
    values: Tensor
    reach: Reach


@dataclass
class PagedPass:
    """With a list of `masks`, it collects those that attention is given, and otherwise ignores."""

    inputs: Inputs
    masks: list[tuple[LayerPages, Tensor | None]] | None = None
    _ranges: dict[Reach, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def write(self, layer: LayerPages, keys: Tensor, values: Tensor) -> None:
        write_pages_(layer.keys, layer.values, keys, values, self.inputs.slots)

    def heads(self, layer: LayerPages, pages: Tensor, like: Tensor, tokens: int) -> Tensor:
        """What stands for the layer's keys or its values. `tokens` is the width of a mask."""
        batch, count, _, size = like.shape
        shape = (batch, count, tokens, size)
        heads = make_wrapper(PagedHeads, shape, dtype=like.dtype, device=like.device)
        heads._pass, heads._layer, heads._pages = self, layer, pages
        return heads

    def ranges(self, reach: Reach) -> tuple[Tensor, Tensor]:
        if reach not in self._ranges:
            self._ranges[reach] = reach.starts(self.inputs.places), self.inputs.places + 1
        return self._ranges[reach]


class PagedHeads(CachedHeads):
    """Only our attention can read them."""

    _pass: PagedPass
    _layer: LayerPages
    _pages: Tensor

    def plain(self) -> Tensor:
        raise PagingError("its own code computes on the keys or values in its cache")

    def attend(
        self,
        query: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """With these as the keys. The layer's reach stands for the mask."""
        current, layer = self._pass, self._layer
        if type(value) is not PagedHeads or value._layer is not layer:
            raise PagingError("it attends to values that are not in its cache")
        if current.masks is not None:
            if mask is None and not causal:
                raise PagingError("its attention is not causal")
            current.masks.append((layer, mask))
        starts, ends = current.ranges(layer.reach)
        if (count := query.shape[2]) < ends.shape[1]:  # Gemma 4's last layers skip the others
            starts, ends = starts[:, -count:], ends[:, -count:]
        tensors = (self._pages, value._pages, current.inputs.table, starts, ends)
        return paged_attention(query, *tensors, scale=scale, softcap=cap, sinks=sinks)
