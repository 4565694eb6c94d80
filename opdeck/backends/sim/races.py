"""Each block's pending reads and writes, and the check that a new one is ordered after them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from opdeck._utils import torch_internals as internals

from . import timeline
from .errors import StreamRaceError


class Region(NamedTuple):
    """The bytes of a block that a tensor covers."""

    start: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Region:
        width = tensor.element_size()
        strides = (*(stride * width for stride in tensor.stride()), 1)
        return cls(int(tensor.storage_offset()) * width, (*tensor.shape, width), strides)

    @property
    def end(self) -> int:
        return self.start + 1 + sum((n - 1) * s for n, s in zip(*self[1:], strict=True))

    def overlaps(self, other: Region) -> bool:
        if self.end <= other.start or other.end <= self.start:
            return False
        if self.start == other.start:
            return True
        # Two sets of columns interleave without touching, so mark one and look through the other.
        marks = torch.zeros(max(self.end, other.end), dtype=torch.bool, device="cpu")
        marks.as_strided(self.sizes, self.strides, self.start).fill_(True)
        return bool(marks.as_strided(other.sizes, other.strides, other.start).any())


class _Access(NamedTuple):
    tick: int
    operator: str
    freed: bool = False


class History:
    def __init__(self) -> None:
        self._by_stream: dict[int, dict[tuple[Region, bool], _Access]] = {}
        self._latest: dict[int, int] = {}

    def check(self, tensor: torch.Tensor, writes: bool, operator: str) -> None:
        stream = timeline.current_stream()
        for other, latest in list(self._latest.items()):
            if timeline.is_finished(other, latest):
                del self._latest[other], self._by_stream[other]
            elif not stream.follows(other, latest):
                self._check_against(other, Region.of(tensor), writes, operator)

    def note(self, tensor: torch.Tensor, writes: bool, operator: str, tick: int) -> None:
        stream_id = timeline.current_stream().stream_id
        accesses = self._by_stream.setdefault(stream_id, {})
        accesses[Region.of(tensor), writes] = _Access(tick, operator)
        self._latest[stream_id] = tick

    def after_free(self, safe_streams: set[int]) -> History | None:
        """What the block's next user could still collide with."""
        others = self._latest.keys() - safe_streams
        if not others:
            return None
        self._latest = {other: self._latest[other] for other in others}
        self._by_stream = {
            other: {key: use._replace(freed=True) for key, use in self._by_stream[other].items()}
            for other in others
        }
        return self

    def _check_against(self, other: int, region: Region, writes: bool, operator: str) -> None:
        stream = timeline.current_stream()
        for (earlier_region, wrote), earlier in self._by_stream[other].items():
            if not (writes or wrote) or stream.follows(other, earlier.tick):
                continue
            if not region.overlaps(earlier_region):
                continue
            if internals.backward_task() != -1 and not earlier.freed:
                stream._clock[other] = earlier.tick  # on a GPU, autograd adds this wait itself
                continue
            remedy = (
                "That tensor was freed and its memory reused: call record_stream() on it first"
                if earlier.freed
                else "Add a wait_stream() or wait_event() between them"
            )
            raise StreamRaceError(
                f"{operator} on {stream} {'writes' if writes else 'reads'} memory that "
                f"{earlier.operator} on {timeline.name_of(other)} may still be "
                f"{'writing' if wrote else 'reading'}. {remedy}."
            )
