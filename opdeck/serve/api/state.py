"""What the routes share: the model, whether it takes work, and how much it has taken."""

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
        self.places_taken = 0  # one for each sequence, until its answer is sent
        self._workers = ThreadPoolExecutor(_WORKERS, "opdeck-text")

    def start(self, model: Generator | Encoder, thread: ModelThread) -> None:
        self.model, self.thread = model, thread
        self.has_loaded = True
        if self._is_closed:
            thread.stop()

    def close(self) -> None:
        """HTTP has ended, so the model's thread ends too."""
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
        places = self.model.max_batch + self.model.max_queue
        if sequences > places:
            message = f"this request has {sequences} sequences, and the server holds {places}"
            raise ApiError(429, message, code="queue_full", headers={"x-should-retry": "false"})
        if self.places_taken + sequences > places:
            message = f"the queue is full: {self.places_taken} of {places} places are taken"
            raise ApiError(429, message, code="queue_full", headers={"retry-after": "1"})

    @contextlib.contextmanager
    def places(self, sequences: int) -> Iterator[None]:
        self.require_room(sequences)
        self.places_taken += sequences
        try:
            yield
        finally:
            self.places_taken -= sequences

    async def off_the_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)
