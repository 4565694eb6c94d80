"""The request bodies, as pydantic models.

A parameter that is not listed here is rejected, so that no client believes that it took effect. The
exceptions are null and the values in `NEUTRAL`, which ask for what the server does anyway.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator, Discriminator, Field, Tag
from pydantic_core import from_json

from opdeck.graphs.garbage import collecting_no_garbage

from .errors import ApiError, unsupported

T = TypeVar("T")
B = TypeVar("B", bound="Body")

_MAX_ITEMS = 2**14  # in any list but one of token ids; it bounds the validation time


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None}
    return value


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _as_inputs(value: object) -> object:
    """One text, or one list of tokens, becomes a list that holds it."""
    if isinstance(value, list) and not (value and isinstance(value[0], int)):
        return value
    return [value]


def _type_name(value: object) -> str:
    return type(value).__name__


def _one_of(expected: str) -> Discriminator:
    """Select a union's member by JSON type, so that an error is about the intended member."""
    return Discriminator(
        _type_name, custom_error_type="invalid_type", custom_error_message=f"expected {expected}"
    )


Items = Annotated[list[T], Field(max_length=_MAX_ITEMS, fail_fast=True)]
Tokens = Annotated[list[int], Field(min_length=1, fail_fast=True)]
Input = Annotated[
    Annotated[str, Tag("str")] | Annotated[Tokens, Tag("list")], _one_of("a text or token ids")
]
Inputs = Annotated[Items[Input], Field(min_length=1), BeforeValidator(_as_inputs)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    # Unsupported parameters, each with the values that are accepted because they change nothing.
    NEUTRAL: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _reject_unsupported(cls, given: object) -> object:
        """A null stands for a parameter's default."""
        if not isinstance(given := _without_nulls(given), dict):
            return given
        supported = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if key not in supported and value not in cls.NEUTRAL.get(key, ()):
                raise _Unsupported(key)
        return given


class _Unsupported(ValueError):
    """Raised with the name of an unsupported parameter."""


class Body(Part):
    model: str
    user: str = ""  # a label, which does not change an answer at OpenAI either

    @classmethod
    @collecting_no_garbage()  # the collector would scan a large body's lists again and again
    def parse(cls: type[B], data: bytearray) -> B:
        try:
            given = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as errors:
            first = errors.errors(include_url=False, include_input=False)[0]
        place = [step for step in first["loc"] if step not in ("str", "list", "dict")]
        if isinstance(cause := first.get("ctx", {}).get("error"), _Unsupported):
            raise unsupported(_param([*place, cause.args[0]]))
        raise ApiError(400, f"{_param(place)}: {first['msg']}", _param(place))


def _param(place: list[int | str]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    return "".join(steps).removeprefix(".")


class EmbeddingBody(Body):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class StreamOptions(Part):
    NEUTRAL = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}

    include_usage: bool = False


class JsonSchema(Part):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # the answer follows the schema either way


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body):
    """A sampling setting that is None is left to the model."""

    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: Count | None = None
    stop: Annotated[Items[Stop], Field(max_length=16), BeforeValidator(_as_list)] = Field([])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    # Its entries are checked later: pydantic would make an error for every one that is wrong.
    logit_bias: Annotated[dict[str, Any], Field(max_length=_MAX_ITEMS)] = Field({})
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These are not OpenAI's, but most servers take them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 0
    ignore_eos: bool = False


class CompletionBody(GenerationBody):
    NEUTRAL = {"best_of": (1,), "echo": (False,), "suffix": ("",)}

    prompt: Inputs
    max_tokens: Count = 16
    logprobs: TopLogprobs | None = None


class ChatBody(GenerationBody):
    NEUTRAL = {
        "function_call": ("none",),
        "functions": ([],),
        "metadata": ({},),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "verbosity": ("medium",),
    }

    # The contents of the messages and tools are validated when the prompt is rendered.
    messages: Annotated[Items[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[dict[str, Any]] = Field([])
    tool_choice: (
        Annotated[
            Annotated[Literal["none", "auto", "required"], Tag("str")]
            | Annotated[dict[str, Any], Tag("dict")],
            _one_of("none, auto, required or a function"),
        ]
        | None
    ) = None
    parallel_tool_calls: bool = True
    safety_identifier: str = ""  # this and the next are the new names of `user`
    prompt_cache_key: str = ""
    chat_template_kwargs: dict[str, Any] = Field({})
