"""Which slot of a preallocated layer holds each token, and how transformers' masks learn that."""

import sys
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.graphs.capture import CaptureError
from opdeck.graphs.position.tracer import length_in_step, size_in_step

_LEAST_SLACK = 16
_DELEGATING_METHODS = ("get_seq_length", "get_query_offset")  # a cache's methods, which ask a layer


class Slots:
    """The layout of layers that share a window: token `t` is in slot `t - start` of `tensors`.

    With a sliding window there are only a few more slots than a step sees: an eighth more, and at
    least 16. When they are used up, the last tokens move to the front. A ring buffer would change
    the order of attention's sums, and with it the last bits.
    """

    def __init__(
        self, window: int | None, capacity: int, most_tokens: int, device: torch.device
    ) -> None:
        self.window, self.capacity = window, capacity
        self.tensors: list[Tensor] = []
        self.size = self._kept = capacity
        self.start = self.oldest = 0  # `oldest` is the first token that is still stored
        self._end = 0  # later slots hold zeros
        if window is not None:
            self._kept = window - 1 + most_tokens  # so that the last tokens can be dropped again
            self.size = min(self._kept + most_tokens + max(window // 8, _LEAST_SLACK), capacity)
            each = torch.arange(self.size, device=device)
            self._start = torch.zeros(1, dtype=torch.long, device=device)
            self._last_to_see, self._to_the_end = each + (window - 1), capacity - each

    def allocate(self, like: Tensor) -> Tensor:
        self.tensors.append(like.new_zeros(*like.shape[:-2], self.size, like.shape[-1]))
        return self.tensors[-1]

    def part(self, tensor: Tensor, first: int, end: int) -> Tensor:
        """The view of the tokens from `first` to `end`, as far as they are still stored."""
        first = max(first, self.oldest)
        return tensor.narrow(-2, first - self.start, end - first)

    def begin(self, length: int) -> None:
        """Prepares the tensors to be filled with the last tokens of a sequence of that length."""
        self.oldest = 0
        self._move_start(length)
        used = length - self.start
        # torch's attention multiplies masked values, NaN included. A window may not fill its part.
        for tensor in self.tensors:
            if self._end and (self.window is not None or not tensor.is_cpu):
                tensor.zero_()
            elif self._end > used:
                tensor[..., used : self._end, :].zero_()
        self._end = used

    def fill(self, tensor: Tensor, tokens: Tensor, length: int) -> None:
        count = tokens.shape[-2]
        self.oldest = max(self.oldest, length - count)
        part = self.part(tensor, 0, length)
        part.copy_(tokens[..., count - part.shape[-2] :, :])

    def make_room(self, length: int, tokens: int) -> None:
        if length + tokens > self.start + self.size:
            old_start = self.start
            self._move_start(length)
            count = length - self.start
            for tensor in self.tensors:
                kept = tensor.narrow(-2, self.start - old_start, count).clone()
                tensor.narrow(-2, 0, count).copy_(kept)
        self._end = max(self._end, length + tokens - self.start)

    def _move_start(self, length: int) -> None:
        if self.window is not None:
            self.start = min(max(length - self._kept, 0), self.capacity - self.size)
            self.oldest = max(self.oldest, self.start)
            self._start.fill_(self.start)

    def for_step(self, length: Tensor, tokens: int) -> "StepSlots":
        first = length if self.window is None else length - self._start
        written = first if tokens == 1 else first + torch.arange(tokens, device=length.device)
        if self.window is None:
            return StepSlots(written, self.size, 0)
        # What transformers' own layer has dropped is hidden even from a mask that has no window.
        offsets = torch.where(self._last_to_see >= first, self._start, self._to_the_end)
        return StepSlots(written, self.size, _Offset(offsets, self.capacity + 1 - self.size))


class _Offset:
    """Turns a slot's index into its token's position, for transformers' masks.

    They add it to the slots' indices. They also add it to the number of slots, to pad the batch's
    mask, and there a tensor would synchronize with the host.
    """

    def __init__(self, by_slot: Tensor, at_most: int) -> None:
        self._by_slot, self._at_most = by_slot, at_most

    def __radd__(self, slots: Tensor | int) -> Tensor | int:
        return slots + (self._by_slot if isinstance(slots, Tensor) else self._at_most)


class QueryOffset:
    """The position of a step's first token, for transformers' masks.

    For a step of several tokens they test whether it is zero, which it never is. With a tensor,
    that test would synchronize with the host.
    """

    def __init__(self, position: Tensor) -> None:
        self._position = position

    def __radd__(self, other: Tensor | int) -> Tensor:
        return other + self._position


class StepSlots(NamedTuple):
    """The slots that one step writes, how many there are in all, and their offset for masks."""

    written: Tensor
    size: int
    offset: _Offset | int


class PreallocatedLayer:
    """A mixin for one step, whose methods replace those that grow a layer's tensors."""

    is_compileable = True  # so transformers masks the unused slots
    keys: Tensor
    values: Tensor
    slots: StepSlots
    length: Tensor  # before the step
    updates: int

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        for tensor, states in ((self.keys, key_states), (self.values, value_states)):
            tensor.index_copy_(tensor.dim() - 2, self.slots.written, states)
        self.updates += 1
        return self.keys[:], self.values[:]  # views, since a layer may keep fewer than it gives

    def get_mask_sizes(self, query_length: int) -> tuple[int, _Offset | int]:
        if self.updates or query_length != len(self.slots.written):
            raise CaptureError("it asks for the size of a mask for tokens other than its step's")
        return size_in_step(self.keys, -2), self.slots.offset

    def get_seq_length(self) -> Tensor | int:
        asker = sys._getframe()
        while asker.f_code.co_name in _DELEGATING_METHODS and asker.f_back is not None:
            asker = asker.f_back
        new = len(self.slots.written) if self.updates else 0
        return length_in_step(self.length[0], new, asker)
