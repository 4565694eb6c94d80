"""Runs the model on the calling thread, and HTTP on another.

The command calls this from the main thread. The model therefore reuses the OpenMP thread pool that
importing and loading have started, and Ctrl-C interrupts a long load.

uvicorn closes a connection that stays idle after a response. It has no timeout for one that has yet
to send its headers, and no limit on such connections: `limit_concurrency` would keep them open and
answer everyone else with a 503. A public server needs a reverse proxy for that.
"""

import asyncio
import contextlib
import ipaddress
import socket
import threading
from collections.abc import Callable

import torch
import uvicorn

from .api.app import create_app
from .api.errors import log_error
from .api.state import State
from .loading import Generator, Served, open_model
from .model_thread import ModelThread
from .options import KEY_VARIABLE, Options
from .ranks import Leader, World

# Longer than clients and proxies keep an idle connection, so that none reuses a closing one.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 3
_BACKLOG = 2048


class Server:
    """Binds its port in the constructor, so that a busy port fails before the model is loaded."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._listener = _listen(options)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._state = State(options)
        self._loop = asyncio.new_event_loop()
        self._stop_requested = asyncio.Event()
        config = uvicorn.Config(
            create_app(self._state),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        self._http = uvicorn.Server(config)

    def run(self, when_ready: Callable[[Served], object], world: World | None = None) -> None:
        """Loads the model, and serves it until `stop` has been called and all answers are sent."""
        http = threading.Thread(target=self._run_http, name="opdeck-http", daemon=True)
        http.start()
        try:
            self._run_model(when_ready, world)
        finally:
            self._http.should_exit = True
            http.join()
            self._loop.close()
        if not self._state.is_stopping:
            raise RuntimeError("the HTTP server has failed")

    @torch.no_grad()
    def _run_model(self, when_ready: Callable[[Served], object], world: World | None) -> None:
        """A failure of the model ends the server, so that a supervisor can restart it."""
        with world.together() if world else contextlib.nullcontext():
            model = open_model(self._options)
        leader = None
        if world is not None:
            assert isinstance(model, Generator)
            leader = Leader(world, model.engine, self.stop)
        thread: ModelThread = ModelThread(leader or model.engine, self._loop)
        self._state.start(model, thread)
        when_ready(model)
        try:
            thread.run(leader.heartbeat if leader else lambda: None)
        except Exception as error:
            self.stop()
            log_error("the model has failed", error)
            raise RuntimeError("the server has ended, since its model has failed") from error
        if leader is not None:
            leader.end()

    def stop(self) -> None:
        """Begins a graceful shutdown. It is safe in any thread, and in a signal handler."""
        self._state.is_stopping = True
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._stop_requested.set)

    def _run_http(self) -> None:
        with self._listener:
            try:
                self._loop.run_until_complete(self._serve())
            finally:
                self._state.close()

    async def _serve(self) -> None:
        draining = asyncio.create_task(self._drain())
        try:
            await self._http.serve([self._listener])
        finally:
            draining.cancel()
            await asyncio.wait([draining])

    async def _drain(self) -> None:
        """Waits for open requests. The port stays open, so that new ones get a 503."""
        await self._stop_requested.wait()
        while self._state.open_sequences:
            await asyncio.sleep(0.05)
        self._http.should_exit = True


def _listen(options: Options) -> socket.socket:
    place = f"{options.host}:{options.port}"
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if options.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError(
                f"other machines can reach {options.host}, so it needs an API key: "
                f"set {KEY_VARIABLE}, or give --api-key"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise OSError(f"cannot listen on {place}: {reason}") from error
    # Connections inherit this. Without it, a token may wait 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
