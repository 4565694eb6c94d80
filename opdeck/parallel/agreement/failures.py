"""Raises one rank's error on all ranks, so that none waits in a collective for a failed rank."""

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
    """A rank failed or exited during a collective. The process group cannot be used again."""


class Lockstep:
    """Runs blocks of code that either succeed on all ranks or raise on all ranks.

    Creating it is a collective, and only one thread at a time may use it. `device` is where the
    blocks run this group's collectives, or None if they use another group.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device | None) -> None:
        self._group, self._device = group, device
        self._has_gloo = "gloo" in dist.get_backend(group)
        # Closing gloo's connections does not wake a rank that waits in shared memory.
        is_on_host = self._has_gloo and device is not None and device.type == "cpu"
        self._has_channel = is_on_host and channel_of(group) is not None
        self._has_queues = device is not None and device.type != "cpu"
        self._depth = 0
        self._abort_reason: str | None = None

    @contextlib.contextmanager
    def together(self, *, has_collectives: bool = True) -> Iterator[None]:
        """If any rank raises in this block, all ranks raise the error of the lowest such rank.

        They raise `RanksPartedError` instead if a rank has skipped a collective that another
        entered.
        """
        self.refuse_if_parted()
        self._depth += 1
        try:
            yield
        except Exception as error:
            self._finish_block(error, has_collectives)
            raise
        else:
            self._finish_block(None, has_collectives)
        finally:
            self._depth -= 1

    def refuse_if_parted(self) -> None:
        if self._abort_reason is not None:
            raise RanksPartedError(self._abort_reason)

    def errors_of_all(self, own: Exception | None) -> list[Exception | None]:
        """All-gathers the ranks' errors. This rank's entry is `own` itself."""
        found: list[object] = [None] * self._group.size()
        dist.all_gather_object(found, own and portable_error(own), self._group)
        errors = cast(list[Exception | None], found)
        for rank, error in enumerate(errors):
            if error is not None:
                error.__cause__ = RuntimeError(f"rank {rank} raised this")
        errors[self._group.rank()] = own
        return errors

    def _finish_block(self, own: Exception | None, has_collectives: bool) -> None:
        """Ends a block. It returns if no rank failed, or if the caller should raise `own`."""
        if self._abort_reason is not None:
            if isinstance(own, RanksPartedError):
                return
            raise RanksPartedError(self._abort_reason) from own
        try:
            with contextlib.nullcontext() if own is None else self._reporting(own):
                depths, failures = self._exchange_status(own is not None)
            if len(set(depths)) > 1:
                raise RuntimeError("they are in different blocks of code")
            if not any(failures):
                return
            if self._group.rank() == 0:  # no rank can report again before the all-gather below ends
                self._group.get_group_store().delete_key(_CAUSE)
            errors = self.errors_of_all(own)
        except (RuntimeError, ValueError) as error:
            self._abort(self._first_report() or str(own or error), own or error)
        rank, first = next((n, error) for n, error in enumerate(errors) if error is not None)
        is_on_all = all(type(error) is type(first) and str(error) == str(first) for error in errors)
        # A device's collectives are queued, so a rank gets here even if another has skipped them.
        if has_collectives and self._has_queues and not is_on_all:
            self._abort(f"rank {rank} failed: {describe(first)}", first)
        if type(own) is not type(first) or str(own) != str(first):
            raise first

    def _exchange_status(self, has_failed: bool) -> list[list[int]]:
        """All-gathers each rank's depth and failure flag.

        Another rank may be waiting in one of the model's collectives, and must not match this one
        with it. Shared memory rejects a mismatched shape at once. gloo might abort the process over
        that, so it gets an all-to-all, which no model uses.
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
        """Publishes the error, and closes the connections if the other ranks do not arrive."""
        if not isinstance(error, RanksPartedError):
            report = f"rank {self._group.rank()} failed: {describe(error)}"
            self._group.get_group_store().compare_set(_CAUSE, "", report)
        timer = threading.Timer(lock.GRACE_SECONDS, self._close_connections)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _first_report(self) -> str | None:
        """The first published error. Later ones are only consequences of skipped collectives."""
        with contextlib.suppress(RuntimeError):  # the store may have gone with its rank
            if (store := self._group.get_group_store()).check([_CAUSE]):
                return store.get(_CAUSE).decode()
        return None

    def _abort(self, cause: str, error: Exception) -> NoReturn:
        self._abort_reason = (
            f"the ranks are out of sync and cannot continue: {cause.replace('opdeck: ', '')}"
        )
        self._close_connections()
        raise RanksPartedError(self._abort_reason) from error

    def _close_connections(self) -> None:
        """gloo has no way to abort, but a wait that times out closes all the rank's connections."""
        if not self._has_gloo:
            return
        group, nothing = self._group, torch.zeros(1, device="cpu")
        for other in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([nothing], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def portable_error(error: Exception) -> Exception:
    """A copy of the error that other ranks can unpickle, or a `RuntimeError` that describes it."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # an error may hold anything
        return RuntimeError(describe(error))
