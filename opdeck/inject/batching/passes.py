"""A model's passes over pages: a chunk of one prompt, or a step of many sequences."""

from functools import partial

import torch
from torch import Tensor, nn

from opdeck.graphs.capture import persistent_tensors
from opdeck.ops.paged_attention.functions import has_paged_kernel

from .decoder import BatchDecoder
from .paged_kv import Inputs, LayerPages
from .ranks import Ranks
from .sequences import Sequence
from .served import Layout, Served
from .sizing import Sizes
from .state_rows import StateRows


class PagedPasses:
    """Owns the pages' memory and the graphs.

    It does not refer to the model, since the model may keep it for a later call.
    """

    def __init__(self, layout: Layout, sizes: Sizes, device: torch.device, ranks: Ranks) -> None:
        self.layout, self.sizes, self._device = layout, sizes, device
        has_kernel = ranks.all(has_paged_kernel(device.type))
        with persistent_tensors():
            self._layers = layout.new_pages(sizes.all_pages, sizes.page_tokens)
        self._tensors = [pages for layer in self._layers for pages in (layer.keys, layer.values)]
        for pages in self._tensors:
            pages[: sizes.padding_pages].zero_()
        self._has_kernel = not self._layers or has_kernel
        self._states: dict[str | None, StateRows] = {}  # by adapter
        self._decoders: dict[tuple[str | None, int], BatchDecoder] = {}  # and by width

    @property
    def nbytes(self) -> int:
        state = sum(tensor.nbytes for tensor in self.layout.initial_state)
        return sum(pages.nbytes for pages in self._tensors) + self.sizes.max_batch * state

    @property
    def has_graphs(self) -> bool:
        return any(each.has_graph(size) for each in self._decoders.values() for size in each.sizes)

    @property
    def path(self) -> str:
        refusals = (decoder.refusal for decoder in self._decoders.values())
        if refusal := next(filter(None, refusals), None):
            return f"the model's own steps, since {refusal}"
        if self.has_graphs:
            return "a graph for each step"
        return "the model's own steps, since they were too few to repay a capture"

    def copy_page(self, source: int, target: int) -> None:
        if source != target:
            for pages in self._tensors:
                pages[target].copy_(pages[source])

    def prefill(self, served: Served, sequence: Sequence, end: int) -> Tensor:
        """Computes its tokens up to `end`, and gives the `[1, vocabulary]` logits after them."""
        start, pages, size = sequence.computed, sequence.page_indices, self.sizes.page_tokens
        if sequence.state is None:
            sequence.state = [tensor.clone() for tensor in self.layout.initial_state]
        on_device = partial(torch.tensor, device=self._device)
        tokens, table = on_device([sequence.tokens[start:end]]), on_device([pages])
        indices = torch.arange(start, end, device=self._device)[None]
        slots = on_device([[pages[at // size] * size + at % size for at in range(start, end)]])
        inputs = Inputs(tokens, indices, indices, slots, table)
        with served.running(sequence.request.adapter):
            return self.layout.forward(served.model, inputs, self._layers, sequence.state)

    def step(self, served: Served, sequences: list[Sequence]) -> tuple[list[Sequence], Tensor]:
        """One step of sequences that share an adapter. Returns them in the order of the logits."""
        adapter = sequences[0].request.adapter
        decoder = self._decoder(served, adapter, max(len(s.table.pages) for s in sequences))
        sequences = self._states[adapter].arrange(sequences)
        return sequences, decoder.step(served, adapter, sequences)

    def warm_up(self, served: Served, batch: int | None) -> None:
        decoder = self._decoder(served, None, 1)
        for size in decoder.sizes if batch is None else [decoder.size_for(batch)]:
            decoder.add_graph(served, None, size)

    def _decoder(self, served: Served, adapter: str | None, pages: int) -> BatchDecoder:
        sizes, width = self.sizes, self.sizes.pages_in_context
        if not self._has_kernel:
            width = min(max(1 << (pages - 1).bit_length(), 4), width)
        if adapter not in self._states:
            self._states[adapter] = StateRows(self.layout.initial_state, sizes.max_batch)
        if (adapter, width) not in self._decoders:
            state = self._states[adapter]
            forward = partial(_step, self.layout, self._layers, state)
            self._decoders[adapter, width] = BatchDecoder(
                served, forward, state.first, sizes.max_batch, width, sizes.page_tokens
            )
        return self._decoders[adapter, width]


def _step(
    layout: Layout,
    layers: list[LayerPages],
    state: StateRows,
    model: nn.Module,
    inputs: Inputs,
    rows: int,
) -> Tensor:
    return layout.forward(model, inputs, layers, state.first(rows))
