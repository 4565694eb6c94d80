"""Gives all ranks the error of any one, so that none waits for a rank that has gone another way."""

import contextlib
import pickle
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import NoReturn, cast

import torch
import torch.distributed as dist

from opdeck.accelerator.errors import describe
from opdeck.ops.all_reduce.channel import channel_of
from opdeck.ops.all_reduce.functions import gather_last_dim
from opdeck.parallel.ranks import lock

_CAUSE = "opdeck/first failure"  # its key in the group's store
_UNUSED_TAG = 0x0DEC


class RanksPartedError(RuntimeError):
    """A rank has failed or exited where the others needed it. The group cannot be used again."""


class Lockstep:
    """All ranks make it together, and one thread at a time uses it.

    `device` is that of the group's collectives in its blocks. With None they are another group's.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device | None) -> None:
        self._group, self._device = group, device
        self._has_gloo = "gloo" in dist.get_backend(group)
        # Only a rank that comes to it can end a wait in shared memory.
        is_on_host = self._has_gloo and device is not None and device.type == "cpu"
        self._has_channel = is_on_host and channel_of(group) is not None
        self._has_queues = device is not None and device.type != "cpu"
        self._depth = 0
        self._parted: str | None = None

    @contextlib.contextmanager
    def together(self, *, has_collectives: bool = True) -> Iterator[None]:
        """All ranks leave this block alike: without an error, or with the lowest failing rank's.

        That is `RanksPartedError` if a rank has left out a collective that another has entered.
        """
        self.refuse_if_parted()
        self._depth += 1
        try:
            yield
        except Exception as error:
            self._settle(error, has_collectives)
            raise
        else:
            self._settle(None, has_collectives)
        finally:
            self._depth -= 1

    def refuse_if_parted(self) -> None:
        if self._parted is not None:
            raise RanksPartedError(self._parted)

    def errors_of_all(self, own: Exception | None) -> list[Exception | None]:
        """Each rank's, or a copy of it."""
        found: list[object] = [None] * self._group.size()
        dist.all_gather_object(found, own and _portable(own), self._group)
        errors = cast(list[Exception | None], found)
        for rank, error in enumerate(errors):
            if error is not None:
                error.__cause__ = RuntimeError(f"rank {rank} raised this")
        errors[self._group.rank()] = own
        return errors

    def _settle(self, own: Exception | None, has_collectives: bool) -> None:
        """It returns if there is no error, or if `own` is the one to raise."""
        if self._parted is not None:
            if isinstance(own, RanksPartedError):
                return
            raise RanksPartedError(self._parted) from own
        try:
            with contextlib.nullcontext() if own is None else self._reporting(own):
                depths, failures = self._meet(own is not None)
            if len(set(depths)) > 1:
                raise RuntimeError("they are in different places")
            if not any(failures):
                return
            if self._group.rank() == 0:  # no rank reports again until the next line has ended
                self._group.get_group_store().delete_key(_CAUSE)
            errors = self.errors_of_all(own)
        except (RuntimeError, ValueError) as error:
            self._part(self._first_report() or str(own or error), own or error)
        rank, first = next((n, error) for n, error in enumerate(errors) if error is not None)
        is_on_all = all(type(error) is type(first) and str(error) == str(first) for error in errors)
        # A device's collectives are queued, so a rank gets here without the others' part in them.
        if has_collectives and self._has_queues and not is_on_all:
            self._part(f"rank {rank} failed: {describe(first)}", first)
        if type(own) is not type(first) or str(own) != str(first):
            raise first

    def _meet(self, has_failed: bool) -> list[list[int]]:
        """By an exchange that none of a model's can be taken for.

        Shared memory at once refuses one of another shape. gloo might end the process over that,
        so it gets a kind of collective that no model uses.
        """
        group, size = self._group, self._group.size()
        own = torch.tensor([[self._depth], [has_failed]], device="cpu")
        if self._has_channel:
            return gather_last_dim(own, [1] * size, group).tolist()
        sent = own.T.repeat(size, 1).to("cpu" if self._has_gloo else self._device)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received.T.tolist()

    @contextlib.contextmanager
    def _reporting(self, error: Exception) -> Iterator[None]:
        """Goes around the wait for the other ranks, which may never come."""
        if not isinstance(error, RanksPartedError):
            report = f"rank {self._group.rank()} failed: {describe(error)}"
            self._group.get_group_store().compare_set(_CAUSE, "", report)
        timer = threading.Timer(lock.GRACE_SECONDS, self._hang_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _first_report(self) -> str | None:
        """Later errors are only those of the collectives that this rank has left out."""
        with contextlib.suppress(RuntimeError):  # the store may have gone with its rank
            if (store := self._group.get_group_store()).check([_CAUSE]):
                return store.get(_CAUSE).decode()
        return None

    def _part(self, cause: str, error: Exception) -> NoReturn:
        self._parted = f"the ranks cannot go on together: {cause.replace('opdeck: ', '')}"
        self._hang_up()
        raise RanksPartedError(self._parted) from error

    def _hang_up(self) -> None:
        """gloo has no way to abort, but a wait that times out closes all the rank's connections."""
        if not self._has_gloo:
            return
        group, nothing = self._group, torch.zeros(1, device="cpu")
        for other in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([nothing], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # an error may hold anything
        return RuntimeError(describe(error))
