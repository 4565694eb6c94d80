"""A cache whose tensors keep their shapes and their memory, as a graph needs."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as stock

from opdeck.graphs.capture import CaptureError, snapshot_of

from .contents import contents_of, is_shared_by_rows, split_cache, window_of
from .slots import PreallocatedLayer, QueryOffset, Slots
from .tree import Path, keep_changes, mix_in, node_at, put, rebuilt


class KVCache:
    """Takes over the contents of a model's own cache, and can give them back.

    It has room for `capacity` tokens, and for `memory_size` tokens of an encoder's output. A step
    takes up to `most_tokens`, and as many can be cropped again. `length` may be on a device, so the
    owner counts the tokens on the host, and passes that count to the methods.
    """

    def __init__(
        self,
        source: object,
        capacity: int,
        device: torch.device,
        most_tokens: int = 1,
        memory_size: int = 0,
    ) -> None:
        found = contents_of(source)
        self.length = torch.zeros(1, dtype=torch.long, device=device)
        self._capacity, self._most_tokens = capacity, most_tokens
        self._by_window: dict[int | None, Slots] = {}
        self._slots: dict[Path, Slots] = {}
        self._tree: Any = rebuilt(source)  # of which each step gets a copy
        for path, layer in found.layers.items():
            window = window_of(layer)
            window = window if window is not None and window < capacity else None
            if window not in self._by_window:
                self._by_window[window] = Slots(window, capacity, most_tokens, device)
            self._slots[path] = self._by_window[window]
            own = node_at(self._tree, path)
            own.keys = own.values = None  # until `fill`, which frees the source's as it goes
            vars(own).pop("cumulative_length", None)
        for path, node in found.objects.items():
            if isinstance(node, stock.DynamicLayer):  # an idle one would speak for the whole cache
                node_at(self._tree, path).is_compileable = True
        self._fixed = {path: torch.empty_like(t, device=device) for path, t in found.fixed.items()}
        self._memory = {path: _memory_like(t, memory_size) for path, t in found.memory.items()}
        for path, tensor in self._fixed.items():
            put(self._tree, path, tensor)
        for path, tensor in self._memory.items():
            put(self._tree, path, tensor.expand(len(found.memory[path]), *tensor.shape[1:]))
        self._as_filled: int | None = None  # the length at which the source's own state is right
        self._cropped_at = 0

    @property
    def nbytes(self) -> int:
        tensors = [*self._growing(), *self._memory.values(), *self._fixed.values()]
        return sum(tensor.nbytes for tensor in tensors)

    @property
    def mask_size(self) -> int:
        """The width of the batch's mask. A window adds one column, for its unused slots."""
        return self._capacity + any(window is not None for window in self._by_window)

    def by_token(self) -> list[tuple[Tensor, int | None]]:
        """The keys and values of the tokens, each with the window that it may outgrow."""
        return [(t, window) for window, slots in self._by_window.items() for t in slots.tensors]

    def memory(self) -> list[Tensor]:
        """The keys and values of an encoder's output, as a step gets them."""
        return [node_at(self._tree, path) for path in self._memory]

    def _growing(self) -> list[Tensor]:
        return [tensor for slots in self._by_window.values() for tensor in slots.tensors]

    def fill(self, source: object, length: int) -> None:
        """Moves the source's tokens in, and frees each of its layers at once to save memory."""
        self._as_filled = self._cropped_at = length
        self.length.fill_(length)
        for path, tensor in self._fixed.items():
            tensor.copy_(node_at(source, path))
        for path, tensor in self._memory.items():
            theirs = node_at(source, path)
            tensor[..., : theirs.shape[-2], :] = theirs[: len(tensor)]
            tensor[..., theirs.shape[-2] :, :].zero_()
        for slots in self._by_window.values():
            slots.begin(length)
        for path, slots in self._slots.items():
            own, theirs = node_at(self._tree, path), node_at(source, path)
            if own.keys is None:
                own.keys, own.values = slots.allocate(theirs.keys), slots.allocate(theirs.values)
            slots.fill(own.keys, theirs.keys, length)
            slots.fill(own.values, theirs.values, length)
            if (window := window_of(theirs)) is not None:  # it may hold a draft's tokens too
                self._cropped_at = length - max(theirs.keys.shape[-2] - window + 1, 0)
            theirs.keys = theirs.values = None
            theirs.is_initialized = False
        self.make_room(length, 1)

    def give_back(self, source: object, length: int) -> None:
        """Copies the tokens back, without the layers' `update`, which may have been patched."""
        for path, slots in self._slots.items():
            own, theirs = node_at(self._tree, path), node_at(source, path)
            if theirs.is_initialized:  # `fill` failed before it came to this one
                continue
            first = 0
            if (window := window_of(theirs)) is not None:
                first = (self._cropped_at if theirs.record_past else length) - window + 1
                theirs.cumulative_length = length
            theirs.keys = slots.part(own.keys, first, length).clone()
            theirs.values = slots.part(own.values, first, length).clone()
            theirs.is_initialized = True
        if length != self._as_filled:  # or else ours may be what a failed trial left
            for path, tensor in self._fixed.items():
                put(source, path, tensor.to(node_at(source, path).device, copy=True))

    def make_room(self, length: int, tokens: int) -> None:
        """Comes before each step. It is no part of a graph, since it seldom does anything."""
        if tokens > self._most_tokens or length + tokens > self._capacity:
            raise ValueError(f"the cache has no room for {tokens} tokens after {length}")
        for slots in self._by_window.values():
            slots.make_room(length, tokens)

    @contextlib.contextmanager
    def step(self, tokens: int) -> Iterator[object]:
        """Yields a cache of the model's own class, on which it takes a step of so many tokens."""
        cache: stock.Cache = rebuilt(self._tree)
        now = {slots: slots.for_step(self.length, tokens) for slots in self._by_window.values()}
        layers = [node_at(cache, path) for path in self._slots]
        for layer, slots in zip(layers, self._slots.values(), strict=True):
            mix_in(PreallocatedLayer, layer)
            vars(layer).update(slots=now[slots], length=self.length, updates=0)
        # T5 makes its mask from the self-attention cache, and not from the whole.
        asked = {cache, split_cache(cache)[0]} if tokens > 1 else set()
        for each in asked:
            each.get_query_offset = partial(_query_offset, each)
        yield cache
        for each in asked:
            del each.get_query_offset
        for layer in layers:
            if layer.updates != 1:
                raise CaptureError("a layer of its cache is not written once in each step")
            del layer.slots, layer.length, layer.updates
        keep_changes(self._tree, cache, self._fixed)
        self.length.add_(tokens)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that undoes the next step, which overwrites the fixed-size state."""
        return snapshot_of((self.length, *self._fixed.values()))

    def crop(self, length: int) -> None:
        """Keeps the first `length` tokens. Masks hide the slots of the others."""
        for slots in self._by_window.values():
            if slots.window is not None and max(length - slots.window + 1, 0) < slots.oldest:
                raise ValueError(f"the cache no longer has the window of token {length}")
        self._cropped_at = length
        self.length.fill_(length)

    def reorder(self, rows: Tensor, length: int, start: int = 0) -> None:
        """Row `i` becomes what row `rows[i]` was.

        Those two rows must have the same first `start` tokens, and the same encoder's output.
        """
        self._as_filled = None
        parts = [tensor for tensor in self._fixed.values() if tensor.numel() > 1]
        for slots in self._by_window.values():
            parts += [slots.part(tensor, start, length) for tensor in slots.tensors]
        for part in parts:
            part.copy_(part.index_select(0, rows))


def _query_offset(cache: stock.Cache, layer_idx: int = 0) -> QueryOffset:
    return QueryOffset(type(cache).get_query_offset(cache, layer_idx))


def _memory_like(tensor: Tensor, size: int) -> Tensor:
    rows = 1 if is_shared_by_rows(tensor) else len(tensor)
    size = max(size, tensor.shape[-2])
    return tensor.new_empty(rows, *tensor.shape[1:-2], size, tensor.shape[-1])
