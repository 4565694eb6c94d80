"""The thread that owns the model, and how work passes between it and the event loop."""

from __future__ import annotations

import asyncio
import queue
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from opdeck.accelerator import get_accelerator
from opdeck.inject.batching.requests import Load

# Windows runs a signal's handler only when a wait ends.
_POLL_SECONDS = 0.5


class Result(Protocol):
    """What the batcher's `Update` and the embedder's `Embedding` have in common."""

    @property
    def ticket(self) -> int: ...
    @property
    def finish(self) -> str | None: ...
    @property
    def error(self) -> Exception | None: ...


Work = TypeVar("Work", contravariant=True)
Output = TypeVar("Output", bound=Result, covariant=True)
RequestT = TypeVar("RequestT")
ResultT = TypeVar("ResultT", bound=Result)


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


class Job(Generic[RequestT, ResultT]):
    """The sequences of one HTTP request. Its methods are for the event loop."""

    def __init__(self, requests: Sequence[RequestT]) -> None:
        self.requests = requests
        self.tickets: list[int] = []  # only the model's thread uses these
        self._arrived: list[tuple[int, ResultT]] = []
        self._error: Exception | None = None
        self._has_results = asyncio.Event()

    async def results(self) -> list[tuple[int, ResultT]]:
        """Waits for new results, and returns each with the index of its request."""
        await self._has_results.wait()
        if self._error is not None:
            raise self._error
        self._has_results.clear()
        arrived, self._arrived = self._arrived, []
        return arrived

    def receive(self, index: int, result: ResultT) -> None:
        self._arrived.append((index, result))
        self._error = self._error or result.error
        self._has_results.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._has_results.set()


class _Cancel(NamedTuple):
    job: Job
    which: slice


class ModelThread(Generic[RequestT, ResultT]):
    """`run` is called by the thread that loaded the model, and the rest by the event loop."""

    def __init__(self, engine: Engine[RequestT, ResultT], loop: asyncio.AbstractEventLoop) -> None:
        self.load = engine.load()  # as of the latest step
        self._has_failed = False
        self._engine, self._loop = engine, loop
        self._commands: queue.SimpleQueue[Job | _Cancel | None] = queue.SimpleQueue()
        self._open_jobs: set[Job] = set()  # only the event loop uses these
        self._owners: dict[int, tuple[Job, int]] = {}  # by ticket, on the model's thread

    def open(self, requests: Sequence[RequestT]) -> Job[RequestT, ResultT]:
        if self._has_failed:
            raise ModelFailure
        job: Job[RequestT, ResultT] = Job(requests)
        self._open_jobs.add(job)
        self._commands.put(job)
        return job

    def cancel(self, job: Job[RequestT, ResultT], index: int) -> None:
        self._commands.put(_Cancel(job, slice(index, index + 1)))

    def close(self, job: Job[RequestT, ResultT]) -> None:
        """Ends the job, and cancels its unfinished sequences."""
        self._open_jobs.remove(job)
        self._commands.put(_Cancel(job, slice(None)))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self, when_idle: Callable[[], None]) -> None:
        """Runs until `stop`. If the engine raises, open jobs fail and the error propagates."""
        try:
            while self._run_commands(self._take_commands()):
                if self._engine.is_idle:
                    when_idle()
                else:
                    self._step()
        except Exception:
            self._has_failed = True
            self._loop.call_soon_threadsafe(self._fail_open_jobs)
            raise

    def _take_commands(self) -> list[Job | _Cancel | None]:
        commands = []
        if self._engine.is_idle:
            try:
                commands.append(self._commands.get(timeout=_POLL_SECONDS))
            except queue.Empty:
                return []
        while not self._commands.empty():
            commands.append(self._commands.get())
        return commands

    def _run_commands(self, commands: list[Job | _Cancel | None]) -> bool:
        for command in commands:
            if command is None:
                return False
            if isinstance(command, Job):
                self._add(command)
                continue
            for ticket in command.job.tickets[command.which]:
                if self._owners.pop(ticket, None):
                    self._engine.cancel(ticket)
        if commands:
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
            # After some errors a GPU fails every later call. This then raises, and ends the server.
            get_accelerator().synchronize()
        for result in results:
            deliveries.append((self._owners[result.ticket], result))
            if result.finish is not None or result.error is not None:
                del self._owners[result.ticket]
        self.load = self._engine.load()
        if deliveries:  # one wake-up for the whole step
            self._loop.call_soon_threadsafe(_deliver, deliveries)

    def _fail_open_jobs(self) -> None:
        for job in self._open_jobs:
            job.fail(ModelFailure())


def _deliver(deliveries: list[tuple[tuple[Job, int], ResultT]]) -> None:
    for (job, index), result in deliveries:
        job.receive(index, result)
