"""A client of many connections on one thread.

It shares the cores with the server, so it only notes bytes and when they came. `replies` reads
them afterwards. It connects to loopback alone, and knows no proxy.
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
_LONGEST_SILENCE = 300.0  # of a server on all connections, in seconds


@dataclass(eq=False)
class Exchange:
    """One request, on a connection of its own."""

    sent: float
    pieces: list[tuple[float, bytes]] = field(default_factory=list)  # each with when it came
    is_open: bool = True


class Client:
    def __init__(self, port: int, longest_silence: float = _LONGEST_SILENCE) -> None:
        self._port, self._longest_silence = port, longest_silence
        self._selector = selectors.DefaultSelector()
        self._sockets: dict[Exchange, socket.socket] = {}
        self._heard = time.perf_counter()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        for exchange in list(self._sockets):
            self.hang_up(exchange)
        self._selector.close()

    def send(self, body: Body | None, path: str = _CHAT) -> Exchange:
        """Without a body it is a GET."""
        content = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: {HOST}:{self._port}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n"
            "Connection: close\r\n\r\n"  # so an answer's end shows without reading the answer
        )
        exchange = Exchange(time.perf_counter())
        connection = socket.create_connection((HOST, self._port), self._longest_silence)
        self._sockets[exchange] = connection
        self._selector.register(connection, selectors.EVENT_READ, exchange)
        connection.sendall(head.encode() + content)
        return exchange

    def receive(self, timeout: float = 1.0) -> list[Exchange]:
        """Those that got more bytes, or that the server has closed."""
        changed = [key.data for key, _ in self._selector.select(timeout)]
        if changed:
            self._heard = time.perf_counter()
        elif time.perf_counter() - self._heard > self._longest_silence:
            raise TimeoutError(f"the server has sent nothing for {self._longest_silence:g} s")
        for exchange in changed:
            try:
                data = self._sockets[exchange].recv(1 << 16)
            except ConnectionError:
                data = b""  # reading the answer will show if it is whole
            if data:
                exchange.pieces.append((time.perf_counter(), data))
            else:
                self.hang_up(exchange)
        return changed

    def hang_up(self, exchange: Exchange) -> None:
        connection = self._sockets.pop(exchange)
        self._selector.unregister(connection)
        connection.close()
        exchange.is_open = False


def exchange_all(port: int, bodies: Sequence[Body | None], path: str = _CHAT) -> list[Exchange]:
    """Sends them together, and waits for every answer."""
    with Client(port) as client:
        exchanges = [client.send(body, path) for body in bodies]
        while any(exchange.is_open for exchange in exchanges):
            client.receive()
    return exchanges
