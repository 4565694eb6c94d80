"""Errors in OpenAI's format, and logging that escapes whatever a client has sent."""

import contextlib
import json
import logging
import traceback
from collections.abc import Iterator, Mapping

from fastapi import Response

from opdeck.inject.batching.requests import ContextError
from opdeck.serve.model_thread import ModelFailure

_MAX_MESSAGE_LENGTH = 1000  # a message may quote what the client sent
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Parameters of llama.cpp's server, and what this one takes for the same purpose.
_EQUIVALENTS = {
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "json_schema": "response_format.json_schema.schema",
    "response_format.schema": "response_format.json_schema.schema",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> str:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": str(self)[:_MAX_MESSAGE_LENGTH],
            "type": _TYPES.get(self.status, kind),
            "param": self.param and self.param[:_MAX_MESSAGE_LENGTH],
            "code": self.code,
        }
        return json.dumps({"error": error})

    def response(self) -> Response:
        return Response(self.body(), self.status, self.headers, "application/json")


def unsupported(param: str, message: str | None = None) -> ApiError:
    if message is None:
        message = f"this server does not support {param}"
        if param in _EQUIVALENTS:
            message += f": use {_EQUIVALENTS[param]}"
    return ApiError(400, message, param, "unsupported_parameter")


@contextlib.contextmanager
def as_bad_request(param: str | None) -> Iterator[None]:
    """Turn a `ValueError` in this block into a 400 response that names `param`."""
    try:
        yield
    except ValueError as error:
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        raise ApiError(400, str(error), param, code) from error


def as_api_error(error: Exception) -> ApiError:
    """An unexpected error is only logged, since its text could reveal other clients' requests."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ModelFailure):
        return ApiError(503, "the model has failed; the server's log says why", code="failed")
    log_error("a request has failed", error)
    return ApiError(500, "the request has failed; the server's log says why")


def log_error(what: str, error: Exception) -> None:
    """Escapes the error's text, so that it cannot control a terminal or forge log lines."""
    # The batcher attaches an error's original traceback as a note.
    frames = "".join([*traceback.format_tb(error.__traceback__), *getattr(error, "__notes__", ())])
    text = ascii(str(error)[:_MAX_MESSAGE_LENGTH])
    logging.getLogger("opdeck").error("%s\n%s%s: %s", what, frames, type(error).__name__, text)
