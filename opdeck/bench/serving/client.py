"""An HTTP client that runs many connections on one thread.

It shares the cores with the server, so it only records the bytes and their arrival times, which
`replies.py` parses afterwards. It connects only to loopback, and ignores proxy settings.
"""

import json
import selectors
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

HOST = "127.0.0.1"
Body = Mapping[str, object]
_CHAT = "/v1/chat/completions"
_TIMEOUT_SECONDS = 300.0  # for a server that sends nothing on any connection


@dataclass(eq=False)
class Exchange:
    """One request, on a connection of its own."""

    sent: float
    pieces: list[tuple[float, bytes]] = field(default_factory=list)  # with arrival times
    is_open: bool = True


class Client:
    def __init__(self, port: int, timeout_seconds: float = _TIMEOUT_SECONDS) -> None:
        self._port, self._timeout_seconds = port, timeout_seconds
        self._selector = selectors.DefaultSelector()
        self._sockets: dict[Exchange, socket.socket] = {}
        self._last_received = time.perf_counter()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        for exchange in list(self._sockets):
            self.disconnect(exchange)
        self._selector.close()

    def send(self, body: Body | None, path: str = _CHAT) -> Exchange:
        """Without a body it is a GET."""
        content = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: {HOST}:{self._port}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n"
            "Connection: close\r\n\r\n"  # marks the response's end without any parsing
        )
        exchange = Exchange(time.perf_counter())
        connection = socket.create_connection((HOST, self._port), self._timeout_seconds)
        self._sockets[exchange] = connection
        self._selector.register(connection, selectors.EVENT_READ, exchange)
        connection.sendall(head.encode() + content)
        return exchange

    def receive(self, timeout: float = 1.0) -> list[Exchange]:
        """Returns the exchanges that got more bytes, or that the server has closed."""
        changed = [key.data for key, _ in self._selector.select(timeout)]
        if changed:
            self._last_received = time.perf_counter()
        elif time.perf_counter() - self._last_received > self._timeout_seconds:
            raise TimeoutError(f"the server has sent nothing for {self._timeout_seconds:g} s")
        for exchange in changed:
            try:
                data = self._sockets[exchange].recv(1 << 16)
            except ConnectionError:
                data = b""  # parsing the response will show whether it is complete
            if data:
                exchange.pieces.append((time.perf_counter(), data))
            else:
                self.disconnect(exchange)
        return changed

    def disconnect(self, exchange: Exchange) -> None:
        connection = self._sockets.pop(exchange)
        self._selector.unregister(connection)
        connection.close()
        exchange.is_open = False


def exchange_all(port: int, bodies: Sequence[Body | None], path: str = _CHAT) -> list[Exchange]:
    """Sends the requests concurrently, and waits for every response."""
    with Client(port) as client:
        exchanges = [client.send(body, path) for body in bodies]
        while any(exchange.is_open for exchange in exchanges):
            client.receive()
    return exchanges
