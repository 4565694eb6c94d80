"""Turns a body into the batcher's requests. `plan` is slow, so it runs off the event loop."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from opdeck.inject.batching.requests import Request
from opdeck.inject.decode.sampling import Processor
from opdeck.serve.loading import Generator, Language
from opdeck.serve.text import Constraint, Detokenizer, Json, logit_bias, penalties

from .bodies import ChatBody, CompletionBody, GenerationBody
from .choices import ChatChoice, Choice, TextChoice
from .errors import ApiError, as_bad_request, unsupported
from .inputs import refuse_if_far_too_long

_OPENAI_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": None}
_PLAIN_CHAT = [{"role": "user", "content": "Hello."}]
_MIN_TEMPERATURE = 1e-5  # dividing by less could overflow, so such a request is greedy


def check_combination(body: ChatBody | CompletionBody) -> None:
    if body.stream_options.include_usage and not body.stream:
        raise ApiError(400, "stream_options needs stream", "stream_options")
    if (body.response_format.type == "json_schema") != bool(body.response_format.json_schema):
        message = "response_format needs a json_schema if and only if its type is json_schema"
        raise ApiError(400, message, "response_format")
    max_tokens = _max_tokens(body)
    if max_tokens is not None and body.min_tokens > max_tokens:
        raise ApiError(400, "min_tokens is more than max_tokens", "min_tokens")
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs", "top_logprobs")
        if body.max_tokens not in (None, max_tokens):
            raise ApiError(400, "max_tokens and max_completion_tokens differ", "max_tokens")


def plan(model: Generator, body: ChatBody | CompletionBody) -> list[Choice]:
    if isinstance(body, ChatBody):
        return _plan_chat(model, body)
    return _plan_completion(model, body)


def _plan_chat(model: Generator, body: ChatBody) -> list[Choice]:
    language = model.variants[body.model].language
    constraint = _format_constraint(language, body)
    with as_bad_request("tools"):
        use = language.tools.prepare(
            body.tools, body.tool_choice, body.parallel_tool_calls, _answer_schema(body)
        )
    if use.constraint is not None:  # it includes the response_format, where that can apply
        constraint = _checked_constraint(body, use.constraint, "tools")
    with as_bad_request("messages"):
        all_text = "\n".join(_strings([body.messages, use.tools, body.chat_template_kwargs]))
        refuse_if_far_too_long(language.prompts, all_text, model.context)
    if body.chat_template_kwargs:
        with as_bad_request("chat_template_kwargs"):
            language.prompts.chat(_PLAIN_CHAT, None, body.chat_template_kwargs)
    with as_bad_request("messages"):
        prompt = language.prompts.chat(body.messages, use.tools, body.chat_template_kwargs)
    top_logprobs = body.top_logprobs if body.logprobs else None
    stop, shown = _stops(language, body, constraint)
    choices: list[Choice] = []
    for request in _requests(model, body, prompt, "messages", top_logprobs, constraint):
        text = Detokenizer(language.tokenizer, (), stop, shown | use.shown)
        parser = use.parser() if use.format else None
        choices.append(ChatChoice(len(choices), request, text, language.end_tokens, parser))
    return choices


def _plan_completion(model: Generator, body: CompletionBody) -> list[Choice]:
    language = model.variants[body.model].language
    constraint = _format_constraint(language, body)
    stop, shown = _stops(language, body, constraint)
    choices: list[Choice] = []
    for given in body.prompt:
        prompt = _tokens(model, language, given) if isinstance(given, str) else given
        requests = _requests(model, body, prompt, "prompt", body.logprobs, constraint)
        before, start = prompt, 0
        if model.is_encoder_decoder:  # its output does not continue the prompt
            before = []
        elif body.logprobs is not None:
            start = _characters(language, given)
        for request in requests:
            text = Detokenizer(language.tokenizer, before, stop, shown)
            uncut = Detokenizer(language.tokenizer, before, shown=shown)
            ends = language.end_tokens
            choices.append(TextChoice(len(choices), request, text, ends, uncut, start))
    return choices


def _stops(
    language: Language, body: GenerationBody, constraint: Constraint | None
) -> tuple[list[str], frozenset[int]]:
    """The stop strings of a request, and the special tokens to decode so that they can match.

    The model's own stop strings act like its EOS token: a request adds to them, and `ignore_eos`
    disables them. They do not apply under a schema, where they could cut the JSON short.
    """
    if body.ignore_eos or constraint is not None:
        return body.stop, frozenset()
    return [*body.stop, *language.stop_strings], language.stop_token_ids


def _tokens(model: Generator, language: Language, prompt: str) -> list[int]:
    with as_bad_request("prompt"):
        refuse_if_far_too_long(language.prompts, prompt, model.context)
        return language.prompts.completion(prompt)


def _characters(language: Language, prompt: str | list[int]) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(map(len, map(Detokenizer(language.tokenizer).push, prompt)))


def _requests(
    model: Generator,
    body: ChatBody | CompletionBody,
    prompt: Sequence[int],
    prompt_param: str,
    top_logprobs: int | None,
    constraint: Constraint | None,
) -> list[Request]:
    """One request for each of a prompt's `n` choices. Choice `i` has the seed `seed + i`."""
    variant = model.variants[body.model]
    settings = _settings(model, variant.language, body)
    first = Request(prompt, _max_tokens(body), settings, None, variant.adapter, top_logprobs)
    with as_bad_request(prompt_param):
        model.engine.check(first)
        if body.min_tokens:
            model.engine.check(replace(first, max_new_tokens=body.min_tokens))
    shared: list[Processor] = []
    if body.logit_bias:
        with as_bad_request("logit_bias"):
            shared.append(logit_bias(body.logit_bias, model.vocabulary))

    start = 1 if model.is_encoder_decoder else len(prompt)  # the first generated position
    requests = []
    for number in range(body.n):
        processors = list(shared)
        if body.presence_penalty or body.frequency_penalty:
            processors.append(penalties(start, body.presence_penalty, body.frequency_penalty))
        if constraint is not None:
            processors.append(constraint())
        seed = None if body.seed is None else (body.seed + number) % 2**64
        requests.append(replace(first, seed=seed, processors=processors))
    return requests


def _max_tokens(body: ChatBody | CompletionBody) -> int | None:
    if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
        return body.max_completion_tokens
    return body.max_tokens


def _settings(model: Generator, language: Language, body: GenerationBody) -> dict[str, object]:
    """The keywords for `generate`.

    A sampling setting comes from the request, else from the model, else from OpenAI's defaults.
    transformers' own defaults are not used, since they would add a `top_k` of 50.
    """
    asked = {name: getattr(body, name) for name in _OPENAI_SAMPLING}
    sampling = dict(_OPENAI_SAMPLING)
    for name in sampling:
        for value in (getattr(model.defaults, name, None), asked[name]):
            if value is not None:
                sampling[name] = value
    is_left_to_model = all(value is None for value in asked.values())
    is_greedy = is_left_to_model and model.defaults.do_sample is False

    settings: dict[str, object] = {"do_sample": False}
    if not is_greedy and (temperature := sampling["temperature"] or 0) >= _MIN_TEMPERATURE:
        top_k = max(sampling["top_k"] or 0, 0)
        settings = {
            **sampling,
            "do_sample": True,
            "temperature": float(temperature),
            "top_k": top_k,
        }
    settings["eos_token_id"] = None if body.ignore_eos else language.end_tokens or None
    settings["forced_eos_token_id"] = None  # or an answer that is cut off would seem complete
    if body.repetition_penalty is not None:
        settings["repetition_penalty"] = body.repetition_penalty
    if "min_tokens" in body.model_fields_set:
        settings |= {"min_new_tokens": body.min_tokens, "min_length": 0}
    return settings


def _answer_schema(body: GenerationBody) -> Json | None:
    wanted = body.response_format
    if wanted.type == "text":
        return None
    return wanted.json_schema.definition if wanted.json_schema else {"type": "object"}


def _format_constraint(language: Language, body: GenerationBody) -> Constraint | None:
    if (schema := _answer_schema(body)) is None:
        return None
    with as_bad_request("response_format"):
        return _checked_constraint(body, language.grammars.json_schema(schema), "response_format")


def _checked_constraint(body: GenerationBody, constraint: Constraint, param: str) -> Constraint:
    for name in ("min_tokens", "ignore_eos"):
        if getattr(body, name):
            raise unsupported(name, f"{name} is not supported together with a schema")
    return lambda: partial(_run_grammar, constraint(), param)


def _run_grammar(processor: Processor, param: str, ids: Tensor, scores: Tensor) -> Tensor:
    """A schema may turn out too complex in the middle of a reply, which is still a bad request."""
    with as_bad_request(param):
        return processor(ids, scores)


def _strings(value: object) -> list[str]:
    """Every string nested in a JSON value, apart from the keys."""
    strings, pending = [], [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            strings.append(item)
        elif isinstance(item, dict | list):
            pending.extend(item.values() if isinstance(item, dict) else item)
    return strings
