"""Answers `/v1/embeddings`."""

import base64
import json
from collections.abc import Sequence

import numpy
from pydantic_core import to_json

from opdeck.serve.loading import Encoder

from .bodies import EmbeddingBody
from .errors import as_bad_request, unsupported
from .exchange import Writer
from .inputs import check_tokens, refuse_if_far_too_long
from .state import State


async def embed(state: State, model: Encoder, body: EmbeddingBody, writer: Writer) -> None:
    if body.dimensions not in (None, model.dimensions):
        raise unsupported("dimensions", f"this model's vectors have {model.dimensions} dimensions")
    with state.reserve(len(body.input)):
        inputs = await state.run_in_worker(lambda: [_tokens(model, each) for each in body.input])
        # Sorted by length, so that each batch needs little padding.
        order = sorted(range(len(inputs)), key=lambda index: len(inputs[index]))
        job = state.thread.open([inputs[index] for index in order])
        items: dict[int, bytes] = {}
        try:
            while len(items) < len(inputs):
                for place, result in await job.results():
                    items[order[place]] = _item(order[place], result.vector, body.encoding_format)
        finally:
            state.thread.close(job)
        tokens = sum(map(len, inputs))
        await writer.send_json(
            b'{"object":"list","model":%b,"data":[%b],"usage":%b}'
            % (
                json.dumps(body.model).encode(),
                b",".join(items[index] for index in range(len(inputs))),
                to_json({"prompt_tokens": tokens, "total_tokens": tokens}),
            )
        )


def _tokens(model: Encoder, given: str | Sequence[int]) -> Sequence[int]:
    with as_bad_request("input"):
        if isinstance(given, str):
            refuse_if_far_too_long(model.prompts, given, model.context)
            (ids,) = model.prompts.encode_inputs([model.recipe.text(given)])
        else:
            ids = list(given)
        model.engine.check(ids)
        check_tokens(ids, model.vocabulary)
    return ids


def _item(index: int, vector: bytes, encoding: str) -> bytes:
    """Each is encoded as it arrives, so that thousands do not stall the loop at the end."""
    values = numpy.frombuffer(vector, "<f4")
    if not numpy.isfinite(values).all():
        raise RuntimeError("the model has given a vector that is not finite")
    encoded = base64.b64encode(vector).decode() if encoding == "base64" else values.tolist()
    return to_json({"object": "embedding", "index": index, "embedding": encoded})
