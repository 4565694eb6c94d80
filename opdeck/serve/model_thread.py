"""The thread that owns the model, and how work passes between it and the event loop."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from opdeck.accelerator import get_accelerator
from opdeck.inject.batching.requests import Load

# Windows runs a signal's handler only when a wait ends.
_LONGEST_WAIT = 0.5


class Result(Protocol):
    """As a batcher's `Update`."""

    @property
    def ticket(self) -> int: ...
    @property
    def finish(self) -> str | None: ...
    @property
    def error(self) -> Exception | None: ...


Work = TypeVar("Work", contravariant=True)
Output = TypeVar("Output", bound=Result, covariant=True)
Asked = TypeVar("Asked")
Answered = TypeVar("Answered", bound=Result)


class Engine(Protocol[Work, Output]):
    """A batcher, or an embedder."""

    @property
    def is_idle(self) -> bool: ...
    def add(self, request: Work, /) -> int: ...
    def cancel(self, ticket: int, /) -> None: ...
    def step(self) -> Sequence[Output]: ...
    def load(self) -> Load: ...


class ModelFailure(RuntimeError):
    """The engine has raised outside any one request, so its state cannot be trusted."""


class Job(Generic[Asked, Answered]):
    """The sequences of one HTTP request. Its methods are for the event loop."""

    def __init__(self, requests: Sequence[Asked]) -> None:
        self.requests = requests
        self.tickets: list[int] = []  # only the model's thread uses these
        self._arrived: list[tuple[int, Answered]] = []
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    async def results(self) -> list[tuple[int, Answered]]:
        """Those that have come since the last call, each with the index of its request."""
        await self._has_news.wait()
        if self._error is not None:
            raise self._error
        self._has_news.clear()
        arrived, self._arrived = self._arrived, []
        return arrived

    def receive(self, index: int, result: Answered) -> None:
        self._arrived.append((index, result))
        self._error = self._error or result.error
        self._has_news.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._has_news.set()


class _Cancel(NamedTuple):
    job: Job
    which: slice


class ModelThread(Generic[Asked, Answered]):
    """`run` is called by the thread that loaded the model, and the rest by the event loop."""

    def __init__(self, engine: Engine[Asked, Answered], loop: asyncio.AbstractEventLoop) -> None:
        self.load = engine.load()  # as of the latest round
        self._has_failed = False
        self._engine, self._loop = engine, loop
        self._orders: queue.SimpleQueue[Job | _Cancel | None] = queue.SimpleQueue()
        self._open_jobs: set[Job] = set()  # the event loop's
        self._owners: dict[int, tuple[Job, int]] = {}  # the model thread's, by ticket

    def open(self, requests: Sequence[Asked]) -> Job[Asked, Answered]:
        if self._has_failed:
            raise ModelFailure
        job: Job[Asked, Answered] = Job(requests)
        self._open_jobs.add(job)
        self._orders.put(job)
        return job

    def cancel(self, job: Job[Asked, Answered], index: int) -> None:
        self._orders.put(_Cancel(job, slice(index, index + 1)))

    def close(self, job: Job[Asked, Answered]) -> None:
        """Cancels whatever is left of it."""
        self._open_jobs.remove(job)
        self._orders.put(_Cancel(job, slice(None)))

    def stop(self) -> None:
        self._orders.put(None)

    def run(self, when_idle: Callable[[], None]) -> None:
        """Until `stop`. If the engine raises, every open job fails, and so does this."""
        try:
            while self._obey(self._take_orders()):
                if self._engine.is_idle:
                    when_idle()
                else:
                    self._step()
        except Exception:
            self._has_failed = True
            self._loop.call_soon_threadsafe(self._fail_open_jobs)
            raise

    def _take_orders(self) -> list[Job | _Cancel | None]:
        orders = []
        if self._engine.is_idle:
            try:
                orders.append(self._orders.get(timeout=_LONGEST_WAIT))
            except queue.Empty:
                return []
        while not self._orders.empty():
            orders.append(self._orders.get())
        return orders

    def _obey(self, orders: list[Job | _Cancel | None]) -> bool:
        for order in orders:
            if order is None:
                return False
            if isinstance(order, Job):
                self._add(order)
                continue
            for ticket in order.job.tickets[order.which]:
                if self._owners.pop(ticket, None):
                    self._engine.cancel(ticket)
        if orders:
            self.load = self._engine.load()
        return True

    def _add(self, job: Job) -> None:
        for index, request in enumerate(job.requests):
            try:
                ticket = self._engine.add(request)
            except Exception as error:  # the job's owner closes it, which cancels its other parts
                self._loop.call_soon_threadsafe(job.fail, error)
                return
            job.tickets.append(ticket)
            self._owners[ticket] = job, index

    def _step(self) -> None:
        deliveries = []
        results = self._engine.step()
        if any(result.error is not None for result in results):
            # After some errors a GPU fails every later call, this one too.
            get_accelerator().synchronize()
        for result in results:
            deliveries.append((self._owners[result.ticket], result))
            if result.finish is not None or result.error is not None:
                del self._owners[result.ticket]
        self.load = self._engine.load()
        if deliveries:  # one wake-up for the whole round
            self._loop.call_soon_threadsafe(_deliver, deliveries)

    def _fail_open_jobs(self) -> None:
        for job in self._open_jobs:
            job.fail(ModelFailure())


def _deliver(deliveries: list[tuple[tuple[Job, int], Answered]]) -> None:
    for (job, index), result in deliveries:
        job.receive(index, result)
