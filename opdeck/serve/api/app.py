"""The FastAPI application and its routes."""

import functools
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from opdeck.serve.loading import Encoder, Generator

from .bodies import Body, ChatBody, CompletionBody, EmbeddingBody
from .completions import complete
from .embeddings import embed
from .errors import ApiError
from .exchange import CancellableResponse, read_body
from .guard import Guard
from .state import State

B = TypeVar("B", bound=Body)


def create_app(state: State) -> FastAPI:
    # No schema and so no documentation pages, which would load other sites' scripts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, options=state.options)

    async def accept(request: Request, kind: type[B]) -> B:
        state.require_room(1)
        body = kind.parse(await read_body(request, state.options.max_body_bytes))
        state.require_name(body.model)
        return body

    def generator() -> Generator:
        if not isinstance(state.model, Generator):
            raise ApiError(400, "this is an embedding model, which does not generate text", "model")
        return state.model

    def card(name: str) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": state.created,
            "owned_by": "opdeck",
            "max_model_len": state.model.context,
        }

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await accept(request, ChatBody)
        return CancellableResponse(functools.partial(complete, state, generator(), body))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await accept(request, CompletionBody)
        return CancellableResponse(functools.partial(complete, state, generator(), body))

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await accept(request, EmbeddingBody)
        if not isinstance(state.model, Encoder):
            raise ApiError(400, "this is a generative model, which does not embed text", "model")
        return CancellableResponse(functools.partial(embed, state, state.model, body))

    @app.get("/v1/models")
    async def models() -> Response:
        state.require_ready()
        return JSONResponse({"object": "list", "data": [card(name) for name in state.model.names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        state.require_ready()
        state.require_name(name)
        return JSONResponse(card(name))

    @app.get("/health")
    async def health() -> Response:
        """The status, the number of accepted sequences, and the fields of the batcher's `Load`."""
        status = state.status
        load = state.thread.load._asdict() if state.has_loaded else {}
        report = {"status": status, "sequences": state.open_sequences, **load}
        return JSONResponse(report, 200 if status == "ok" else 503)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        if error.status_code == 404:  # most often, a client's base URL lacks /v1
            paths = [route.path for route in app.routes if isinstance(route, APIRoute)]
            message += f". This server has {', '.join(path for path in paths if '{' not in path)}"
        return ApiError(error.status_code, message, headers=error.headers).response()

    return app
