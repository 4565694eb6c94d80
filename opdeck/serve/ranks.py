"""A tensor-parallel server.

Rank 0 owns the port. Before each step it broadcasts the requests that were added or cancelled, so
that the batchers of all ranks stay identical.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from opdeck.accelerator import init_distributed
from opdeck.inject.batching.requests import Load, Request, Update
from opdeck.ops.all_reduce.channel import channel_of
from opdeck.ops.all_reduce.functions import gather_last_dim
from opdeck.parallel.agreement.failures import Lockstep

if TYPE_CHECKING:
    from opdeck.inject.batching.batcher import Batcher

_IDLE, _STEP, _END = range(3)  # what the ranks do once they have applied the changes

Change = Request | int  # a request to add, or the ticket of one to cancel


class World:
    """All ranks, in a gloo process group that is separate from the model's collectives."""

    def __init__(self) -> None:
        init_distributed()
        self._group = dist.new_group(backend="gloo")
        self.is_first = self._group.rank() == 0
        self.together = Lockstep(self._group, None).together
        channel_of(self._group)  # set up now, so that the first step does not pay for it
        self.stop_requested = False  # by a signal to any rank, once `exchange` has passed it on

    def exchange(self, changes: list[Change], action: int) -> tuple[list[Change], int]:
        """Returns rank 0's arguments. With no changes, it costs one all-gather of three numbers."""
        own = torch.tensor([[len(changes)], [action], [self.stop_requested]], device="cpu")
        gathered = gather_last_dim(own, [1] * self._group.size(), self._group)
        counts, actions, stops = gathered.tolist()
        if any(stops):
            self.stop_requested = True
        if counts[0]:
            sent = [changes]
            dist.broadcast_object_list(sent, 0, self._group, torch.device("cpu"))
            (changes,) = sent
        return changes, actions[0]

    def follow(self, batcher: Batcher) -> None:
        """The loop of every rank but rank 0, which runs until that rank ends it."""
        while True:
            changes, action = self.exchange([], _IDLE)
            for change in changes:
                if isinstance(change, Request):
                    batcher.add(change)
                else:
                    batcher.cancel(change)
            if action == _END:
                return
            if action == _STEP:
                batcher.step()


class Leader:
    """Wraps rank 0's batcher, and repeats its calls on the other ranks.

    `stop` is called when another rank has received a signal.
    """

    def __init__(self, world: World, batcher: Batcher, stop: Callable[[], None]) -> None:
        self._world, self._batcher, self._stop = world, batcher, stop
        self._changes: list[Change] = []

    @property
    def is_idle(self) -> bool:
        return self._batcher.is_idle

    def load(self) -> Load:
        return self._batcher.load()

    def add(self, request: Request) -> int:
        ticket = self._batcher.add(request)
        # Rank 0 samples the tokens, so the other ranks need no logits processors.
        self._changes.append(replace(request, processors=(), top_logprobs=None))
        return ticket

    def cancel(self, ticket: int) -> None:
        self._batcher.cancel(ticket)
        self._changes.append(ticket)

    def step(self) -> list[Update]:
        self._broadcast(_STEP)
        return self._batcher.step()

    def heartbeat(self) -> None:
        """Called while idle, so that no collective times out and a dead rank is noticed."""
        self._broadcast(_IDLE)

    def end(self) -> None:
        self._broadcast(_END)

    def _broadcast(self, action: int) -> None:
        changes, self._changes = self._changes, []
        was_requested = self._world.stop_requested
        self._world.exchange(changes, action)
        if self._world.stop_requested and not was_requested:
            self._stop()
