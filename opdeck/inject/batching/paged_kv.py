"""A layer's keys and values in pages, as the model's code sees them in one pass."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.torch_internals import make_wrapper
from opdeck.graphs.low_precision_kv import CachedKV
from opdeck.ops.paged_attention import paged_attention
from opdeck.ops.paged_attention.operators import write_pages_


class PagingError(RuntimeError):
    """The model's code needs something of its cache that pages cannot give."""


class AttentionSpan(NamedTuple):
    """How far back a query sees: to the first token, through a window, or within its chunk."""

    window: int | None = None
    chunk: int | None = None

    def starts(self, indices: Tensor) -> Tensor:
        """The first token that a query at each of these indices sees."""
        if self.window is not None:
            return (indices - (self.window - 1)).clamp(min=0)
        return torch.zeros_like(indices) if self.chunk is None else indices - indices % self.chunk


class Inputs(NamedTuple):
    """The inputs of one pass. All but the page table are `[sequences, tokens]`."""

    tokens: Tensor
    positions: Tensor  # the model's position ids
    indices: Tensor  # each token's index in its sequence; only a trial has other positions
    slots: Tensor  # where each token is stored, counted through all pages
    table: Tensor


@dataclass
class LayerPages:
    """One layer's keys and values, each `[pages, heads, page_tokens, width]`."""

    keys: Tensor
    values: Tensor
    span: AttentionSpan


@dataclass
class PagedPass:
    """One forward pass over pages. Its masks are ignored, but a trial collects them in `masks`."""

    inputs: Inputs
    masks: list[tuple[LayerPages, Tensor | None]] | None = None
    _ranges: dict[AttentionSpan, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def write(self, layer: LayerPages, keys: Tensor, values: Tensor) -> None:
        write_pages_(layer.keys, layer.values, keys, values, self.inputs.slots)

    def heads(self, layer: LayerPages, pages: Tensor, like: Tensor, tokens: int) -> Tensor:
        """A `PagedKV` for the layer's keys or values. It appears to hold so many `tokens`."""
        batch, count, _, size = like.shape
        shape = (batch, count, tokens, size)
        heads = make_wrapper(PagedKV, shape, dtype=like.dtype, device=like.device)
        heads._pass, heads._layer, heads._pages = self, layer, pages
        return heads

    def ranges(self, span: AttentionSpan) -> tuple[Tensor, Tensor]:
        if span not in self._ranges:
            self._ranges[span] = span.starts(self.inputs.indices), self.inputs.indices + 1
        return self._ranges[span]


class PagedKV(CachedKV):
    """Keys or values that only opdeck's attention can read. Any other use raises `PagingError`."""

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
        """Attention with these as the keys. The layer's span takes the place of the mask."""
        current, layer = self._pass, self._layer
        if type(value) is not PagedKV or value._layer is not layer:
            raise PagingError("it attends to values that are not in its cache")
        if current.masks is not None:
            if mask is None and not causal:
                raise PagingError("its attention is not causal")
            current.masks.append((layer, mask))
        starts, ends = current.ranges(layer.span)
        if (count := query.shape[2]) < ends.shape[1]:  # Gemma 4's last layers skip the others
            starts, ends = starts[:, -count:], ends[:, -count:]
        tensors = (self._pages, value._pages, current.inputs.table, starts, ends)
        return paged_attention(query, *tensors, scale=scale, softcap=cap, sinks=sinks)
