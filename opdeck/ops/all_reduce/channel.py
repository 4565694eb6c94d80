"""Runs collectives in a process group's shared memory, with chunking and failure detection.

A waiting rank spins for microseconds, then yields its core, then sleeps, so there may be more ranks
than cores.
"""

import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck._utils.torch_internals import host_timeout

from . import layout
from .operators import shared_gather, shared_sum
from .segment import share_memory

if TYPE_CHECKING:
    import psutil

SLOT_BYTES = 1 << 20
# The native wait returns this often, to notice a dead rank or Ctrl-C.
_POLL_SECONDS = 0.2


class Channel:
    def __init__(self, segment: Tensor, rank: int, pids: list[int], timeout: float) -> None:
        import psutil  # here, since it would be a fifth of importing the ops

        self._segment = segment
        self._rank = rank
        self._processes = [psutil.Process(pid) for pid in pids]
        self._timeout = timeout
        self._step = 0
        self._failure: str | None = None

    def sum(self, out: Tensor, x: Tensor) -> None:
        if x.nbytes <= SLOT_BYTES:
            return self._run(shared_sum, out, x, x.numel())
        count = SLOT_BYTES // x.element_size()
        for target, source in zip(out.view(-1).split(count), x.view(-1).split(count), strict=True):
            self._run(shared_sum, target, source, x.numel())

    def gather(self, out: Tensor, x: Tensor, widest: int) -> None:
        """`widest` is the largest last dimension of any rank's `x`. Such a row must fit a slot."""
        rows, count = x.shape[:-1].numel(), SLOT_BYTES // max(1, widest * x.element_size())
        if rows <= count:
            return self._run(shared_gather, out, x, out.numel())
        targets, sources = (t.view(rows, t.shape[-1]).split(count) for t in (out, x))
        for target, source in zip(targets, sources, strict=True):
            self._run(shared_gather, target, source, out.numel())

    def _run(self, operator: Callable[..., None], out: Tensor, x: Tensor, tag: int) -> None:
        if self._failure:
            raise RuntimeError(
                f"opdeck: the ranks are out of step after an earlier error: {self._failure}"
            )
        self._step += 1
        deadline = time.monotonic() + self._timeout
        dead: list[int] = []
        try:
            while True:
                try:
                    return operator(
                        out, x, self._segment, self._rank, self._step, tag, _POLL_SECONDS
                    )
                except RuntimeError as error:
                    if layout.TIMED_OUT not in str(error):
                        raise
                    if dead:
                        raise RuntimeError(f"opdeck: rank {dead[0]} has exited") from None
                    if time.monotonic() > deadline:
                        raise RuntimeError(f"{error} within {self._timeout:g} s") from None
                    # One more try follows, since a rank may have arrived just before it left.
                    dead = [n for n, process in enumerate(self._processes) if _ended(process)]
        except BaseException as error:
            self._failure = repr(error)
            raise


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel | None]"
_channels = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup) -> Channel | None:
    """The group's channel, if it can have one. The first call is itself a collective."""
    if group not in _channels:
        _channels[group] = _open(group)
    return _channels[group]


def _open(group: dist.ProcessGroup) -> Channel | None:
    shared = share_memory(group.size() * layout.row_bytes(SLOT_BYTES), group)
    if shared is None:
        return None
    memory, pids = shared
    with torch.inference_mode(False):  # it outlives the caller's mode
        segment = torch.frombuffer(memory, dtype=torch.uint8).view(group.size(), -1)
    return Channel(segment, group.rank(), pids, host_timeout(group))


def _ended(process: "psutil.Process") -> bool:
    import psutil

    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
