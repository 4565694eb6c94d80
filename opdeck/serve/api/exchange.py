"""Reads a request's body and writes its response, for a client that may be slow or disconnect."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .errors import ApiError, as_api_error

CLIENT_TIMEOUT_SECONDS = 60.0  # for a whole body to arrive, or for one write to be read
_CHUNK_BYTES = 2**16


async def read_body(request: Request, limit: int) -> bytearray:
    # With this type, a request from another site's page needs a CORS preflight, which fails.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise ApiError(415, "the Content-Type must be application/json")
    too_large = ApiError(413, f"the body has more than {limit} bytes", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large

    async def read() -> bytearray:
        body = bytearray()
        async for piece in request.stream():
            if len(body) + len(piece) > limit:
                raise too_large
            body += piece
        return body

    try:
        return await asyncio.wait_for(read(), CLIENT_TIMEOUT_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        message = "the body did not arrive in time"
        raise ApiError(408, message, headers={"connection": "close"}) from None


class Writer:
    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self.writing_since: float | None = None
        self._send = send

    async def send_json(self, body: bytes) -> None:
        await self._begin(b"application/json", (b"content-length", b"%d" % len(body)))
        await self.write(body, is_last=True)

    async def begin_events(self) -> None:
        unbuffered = (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")
        await self._begin(b"text/event-stream; charset=utf-8", *unbuffered)

    async def write(self, data: bytes, is_last: bool = False) -> None:
        """Writes in chunks, since uvicorn applies backpressure only between two messages."""
        for start in range(0, len(data), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            more = end < len(data) or not is_last
            self.writing_since = time.monotonic()
            await self._send(
                {"type": "http.response.body", "body": data[start:end], "more_body": more}
            )
        self.writing_since = None

    async def _begin(self, kind: bytes, *others: tuple[bytes, bytes]) -> None:
        self.has_begun = True
        headers = [(b"content-type", kind), *others]
        self.writing_since = time.monotonic()
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.writing_since = None


class CancellableResponse(Response):
    """Runs `write`, and cancels it when the client disconnects or stops reading.

    Starlette notices a disconnection only in a streaming response, whose status is sent first.
    """

    def __init__(self, write: Callable[[Writer], Awaitable[None]]) -> None:
        super().__init__()
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = Writer(send)
        writing = asyncio.create_task(self._write_or_report_error(writer))
        tasks = [writing, asyncio.create_task(_disconnection(receive))]
        try:
            while not any(task.done() for task in tasks) and not _is_stuck(writer):
                await asyncio.wait(
                    tasks, timeout=CLIENT_TIMEOUT_SECONDS / 4, return_when=asyncio.FIRST_COMPLETED
                )
            if writing.done():
                writing.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _write_or_report_error(self, writer: Writer) -> None:
        try:
            await self._write(writer)
        except Exception as error:
            if not writer.has_begun:
                raise
            await writer.write(f"data: {as_api_error(error).body()}\n\n".encode(), is_last=True)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _is_stuck(writer: Writer) -> bool:
    since = writer.writing_since
    return since is not None and time.monotonic() - since > CLIENT_TIMEOUT_SECONDS
