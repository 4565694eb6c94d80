"""A server on several ranks. The first has the port, and tells the others what its batcher does."""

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

_REST, _STEP, _END = range(3)  # what follows a round's changes

Change = Request | int  # one to add, or the ticket of one to cancel


class World:
    """All the launcher's ranks, in a group that no collective of the model's can meet."""

    def __init__(self) -> None:
        init_distributed()
        self._group = dist.new_group(backend="gloo")
        self.is_first = self._group.rank() == 0
        self.together = Lockstep(self._group, None).together
        channel_of(self._group)  # now, so that the first round is like any other
        self.is_told_to_stop = False  # this rank, or on the first one, any

    def round(self, changes: list[Change], action: int) -> tuple[list[Change], int]:
        """The first rank's arguments. Most rounds have no changes, and cost three numbers."""
        own = torch.tensor([[len(changes)], [action], [self.is_told_to_stop]], device="cpu")
        counts, actions, stops = gather_last_dim(
            own, [1] * self._group.size(), self._group
        ).tolist()
        if any(stops):
            self.is_told_to_stop = True
        if counts[0]:
            sent = [changes]
            dist.broadcast_object_list(sent, 0, self._group, torch.device("cpu"))
            (changes,) = sent
        return changes, actions[0]

    def follow(self, batcher: Batcher) -> None:
        """The work of any rank but the first, until that one ends it."""
        while True:
            changes, action = self.round([], _REST)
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
    """The first rank's batcher, as the model's thread drives it. `stop` begins the server's end."""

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
        # All ranks take this one's tokens, so the others need nothing that only chooses them.
        self._changes.append(replace(request, processors=(), top_logprobs=None))
        return ticket

    def cancel(self, ticket: int) -> None:
        self._batcher.cancel(ticket)
        self._changes.append(ticket)

    def step(self) -> list[Update]:
        self._tell(_STEP)
        return self._batcher.step()

    def rest(self) -> None:
        """Now and then while it is idle, so that no wait times out, and a dead rank is noticed."""
        self._tell(_REST)

    def end(self) -> None:
        self._tell(_END)

    def _tell(self, action: int) -> None:
        changes, self._changes = self._changes, []
        was_told = self._world.is_told_to_stop
        self._world.round(changes, action)
        if self._world.is_told_to_stop and not was_told:
            self._stop()
