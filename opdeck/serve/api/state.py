"""The state that the routes share: the model, the server's status and the queue's occupancy."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from opdeck.serve.loading import Encoder, Generator
from opdeck.serve.model_thread import ModelThread
from opdeck.serve.options import Options

from .errors import ApiError

T = TypeVar("T")

_WORKERS = 4  # so that a slow grammar does not hold up the next prompt
_REASONS = {"loading": "the model is still loading", "stopping": "the server is stopping"}


class State:
    # These are set when the model has loaded.
    model: Generator | Encoder
    thread: ModelThread

    def __init__(self, options: Options) -> None:
        self.options = options
        self.created = int(time.time())
        self.has_loaded = False
        self.is_stopping = False
        self._is_closed = False
        self.open_sequences = 0  # accepted, and not yet answered in full
        self._workers = ThreadPoolExecutor(_WORKERS, "opdeck-text")

    def start(self, model: Generator | Encoder, thread: ModelThread) -> None:
        self.model, self.thread = model, thread
        self.has_loaded = True
        if self._is_closed:
            thread.stop()

    def close(self) -> None:
        """Called when the HTTP server has ended. It stops the model's thread too."""
        self._is_closed = True
        self._workers.shutdown(wait=False, cancel_futures=True)
        if self.has_loaded:
            self.thread.stop()

    @property
    def status(self) -> str:
        if self.is_stopping:
            return "stopping"
        return "ok" if self.has_loaded else "loading"

    def require_ready(self) -> None:
        if (status := self.status) != "ok":
            raise ApiError(503, _REASONS[status], code=status)

    def require_name(self, name: str) -> None:
        if name not in self.model.names:
            message = f"this server has {', '.join(self.model.names)}, and no model {name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def require_room(self, sequences: int) -> None:
        self.require_ready()
        capacity = self.model.max_batch + self.model.max_queue
        if sequences > capacity:
            message = f"this request has {sequences} sequences, and the limit is {capacity}"
            raise ApiError(429, message, code="queue_full", headers={"x-should-retry": "false"})
        if self.open_sequences + sequences > capacity:
            message = f"the queue is full: {self.open_sequences} of {capacity} sequences are open"
            raise ApiError(429, message, code="queue_full", headers={"retry-after": "1"})

    @contextlib.contextmanager
    def reserve(self, sequences: int) -> Iterator[None]:
        self.require_room(sequences)
        self.open_sequences += sequences
        try:
            yield
        finally:
            self.open_sequences -= sequences

    async def run_in_worker(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)
