"""Checks the API key or the Host header, and gives every failure OpenAI's error body."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from opdeck.serve.options import Options

from .errors import ApiError, as_api_error


class Guard:
    """A plain ASGI middleware, which adds nothing to the cost of a streamed token."""

    def __init__(self, app: ASGIApp, options: Options) -> None:
        self._app = app
        self._own_names = {"localhost", options.host.lower()}
        self._key = None if options.api_key is None else _digest(options.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Headers(scope=scope)
            if self._key is None:
                self._check_host(headers.get("host", ""))
            elif scope["path"] != "/health":
                _check_key(headers.get("authorization", ""), self._key)
            await self._app(scope, receive, send)
        except Exception as error:
            await as_api_error(error).response()(scope, receive, send)

    def _check_host(self, header: str) -> None:
        """Prevents DNS rebinding: such a page's requests carry its own name in Host."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            is_local = name in self._own_names or ipaddress.ip_address(name).is_loopback
        except ValueError:
            is_local = False
        if not is_local:
            message = "without an API key, this server answers only to a loopback name in Host"
            raise ApiError(403, message, code="invalid_host")


def _check_key(header: str, expected: bytes) -> None:
    scheme, _, key = header.partition(" ")
    if not (hmac.compare_digest(_digest(key.strip()), expected) and scheme.lower() == "bearer"):
        raise ApiError(
            401,
            "the API key is missing or wrong",
            code="invalid_api_key",
            headers={"www-authenticate": "Bearer"},
        )


def _digest(key: str) -> bytes:
    """Digests have a fixed length, so a comparison's time does not reveal that of the key."""
    return hashlib.sha256(key.encode()).digest()
