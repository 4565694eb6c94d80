"""Validates OpenAI's messages and tools, and converts them to the form that templates read."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Json = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content")
_MAX_DEPTH = 64
_MAX_MESSAGES = 2048  # some templates go through all messages, or all calls, for each message


def check_text(value: object, where: str, depth: int = 0) -> None:
    """Refuses what no tokenizer or template can take, anywhere inside a JSON value."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"{where} is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            code = ord(value[error.start])
            raise ValueError(f"{where} holds the lone surrogate U+{code:X}") from None
    elif isinstance(value, Mapping):
        for item in (*value, *value.values()):
            check_text(item, where, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            check_text(item, where, depth + 1)


def read_messages(messages: Sequence[Json]) -> list[Json]:
    """Joins each message's content parts with line breaks, and parses tool call arguments."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list of at least one message")
    read = [_read_message(each, f"messages[{index}]") for index, each in enumerate(messages)]
    if max(len(read), sum(len(each.get("tool_calls", ())) for each in read)) > _MAX_MESSAGES:
        raise ValueError(f"a chat may have at most {_MAX_MESSAGES} messages, and as many calls")
    return read


def read_tools(tools: Sequence[Json] | None) -> dict[str, Json]:
    """Each tool's function, by its name."""
    if not isinstance(tools, list | tuple | None):
        raise ValueError("tools must be a list")
    functions: dict[str, Json] = {}
    for index, tool in enumerate(tools or ()):
        where = f"tools[{index}]"
        function = _function_of(tool, where)
        check_text(tool, where)
        if not re.fullmatch(r"[\w.-]{1,128}", function["name"], re.ASCII):
            raise ValueError(f"the name of {where} must be 1 to 128 letters, digits, _, - or .")
        if function["name"] in functions:
            raise ValueError(f"two tools are named {function['name']}")
        if not isinstance(function.get("parameters"), dict | None):
            raise ValueError(f"the parameters of {where} must be a JSON schema")
        functions[function["name"]] = function
    return functions


def _read_message(message: object, where: str) -> Json:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise ValueError(f"{where} must have one of the roles {', '.join(_ROLES)}")
    role = "system" if message["role"] == "developer" else message["role"]
    fields = {key: value for key, value in message.items() if value not in (None, [])}
    fields.pop("parsed", None)  # the copy of the content that the openai client's `parse` adds
    if unknown := fields.keys() - {"role", "content", "refusal", "tool_calls", *_TEXT_FIELDS}:
        raise ValueError(f"{where} has the field {min(unknown)!a}, which is not supported")
    if role == "assistant":
        fields.setdefault("content", fields.get("refusal", ""))
    read: Json = {"role": role, "content": _join_parts(fields.get("content"), where)}
    for key in _TEXT_FIELDS:
        if key in fields:
            if not isinstance(fields[key], str):
                raise ValueError(f"{where}.{key} must be a string")
            read[key] = fields[key]
    if "tool_calls" in fields:
        if role != "assistant" or not isinstance(fields["tool_calls"], list):
            raise ValueError(f"{where}.tool_calls must be a list, in a message of the assistant")
        read["tool_calls"] = [_read_call(call, where) for call in fields["tool_calls"]]
    check_text(read, where)
    return read


def _join_parts(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"{where}.content must be a string or a list of text parts")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"{where}.content takes only parts with text, not this {kind!a} part")
        texts.append(part[kind])
    return "\n".join(texts)


def _read_call(call: Json, where: str) -> Json:
    function = _function_of(call, f"a tool call in {where}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"a tool call in {where} has arguments that are not JSON") from error
    if not isinstance(arguments, dict):
        raise ValueError(f"a tool call in {where} has arguments that are not a JSON object")
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": str(call["id"]), **read} if call.get("id") else read


def _function_of(entry: object, where: str) -> Json:
    if isinstance(entry, dict) and entry.get("type", "function") == "function":
        function = entry.get("function")
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            return function
    raise ValueError(f"{where} must have the type 'function', and a function with a name")
