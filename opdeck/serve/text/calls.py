"""How a model writes tool calls. Its template's rendering of an example shows that."""

import contextlib
import json
import re
import secrets
import string
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from .messages import Json
from .template import CLOSING, EXAMPLE, EXAMPLE_ID, EXAMPLE_TOOLS, OPENING, Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GAP = re.compile(r"[\s;,]*")
_MALFORMED = (ValueError, KeyError, TypeError, RecursionError)
_decode = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class ToolCall:
    index: int  # among the reply's calls
    id: str
    name: str
    arguments: str  # a JSON object


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass(frozen=True)
class JsonFormat:
    """A JSON object for each call, or one list of them. With no opening, it begins the reply."""

    opening: str = ""
    closing: str = ""
    padding: str = ""  # between those and the JSON
    is_list: bool = False
    name_key: str = "name"
    arguments_key: str = "arguments"
    divider: str = ""  # if there is one, a call is the name, this, and the arguments' object

    @property
    def bracket(self) -> str:
        return "[" if self.is_list else "{"

    @property
    def marks(self) -> str:
        return f"{self.opening} {self.divider} {self.closing}"

    def read(self, text: str, tools: list[Json]) -> Iterator[str | Call]:
        """The calls in a text that starts with one, and all else in it."""
        names = {tool["function"]["name"] for tool in tools}
        start = 0
        while start < len(text):
            calls, end = self._read_one(text, start, names)
            if calls:
                yield from calls
            else:
                end = text.find(self.opening, start + 1) if self.opening else -1
                end = len(text) if end < 0 else end
                yield text[start:end]
            start = end

    def _read_one(self, text: str, start: int, names: Collection[str]) -> tuple[list[Call], int]:
        if not text.startswith(self.opening, start):
            return [], start
        calls: list[Call] = []
        end = _skip_gap(text, start + len(self.opening))
        with contextlib.suppress(*_MALFORMED):
            while not calls or text.startswith("{", end):  # one opening may serve several
                found, end = self._read_value(text, end, names)
                calls += found
                end = _skip_gap(text, end)
        if text.startswith(self.closing, end):
            return calls, _skip_gap(text, end + len(self.closing))
        return calls, len(text) if self.closing.startswith(text[end:]) else end

    def _read_value(self, text: str, start: int, names: Collection[str]) -> tuple[list[Call], int]:
        if self.divider:
            middle = text.index(self.divider, start)
            value, end = _decode(text, _skip_gap(text, middle + len(self.divider)))
            return [_call(text[start:middle].strip(), value, names)], end
        value, end = _decode(text, start)
        listed = value if isinstance(value, list) else [value]
        return [_call(each[self.name_key], self._arguments_of(each), names) for each in listed], end

    def _arguments_of(self, call: Json) -> object:
        for key in (self.arguments_key, "arguments", "parameters"):
            if key in call:
                return call[key]
        return {} if len(call) == 1 else None


@dataclass(frozen=True)
class DescribedFormat:
    """One that a response template of transformers describes."""

    opening: str
    marks: str  # a text with every token that marks a part of a call
    field: Json

    def read(self, text: str, tools: list[Json]) -> Iterator[str | Call]:
        names = {tool["function"]["name"] for tool in tools}
        for part in re.split(f"(?={re.escape(self.opening)})", text):
            try:
                yield from self._read_one(part, tools, names)
            except _MALFORMED:
                yield part

    def _read_one(self, text: str, tools: list[Json], names: Collection[str]) -> list[str | Call]:
        from transformers.utils.chat_parsing import ResponseParser

        fields = {"tool_calls": self.field, "content": {"content": "text"}}
        parser = ResponseParser({"start_anchor": "\0", "fields": fields}, prefix="", tools=tools)
        # What only the end of the text would close has been cut off.
        closed = [
            event["value"]
            for event in parser.feed(text + "\n\n")
            if event["type"] == "region_close" and event["field"] == "tool_calls"
        ]
        (value,) = closed
        functions = [each["function"] for each in (value if isinstance(value, list) else [value])]
        calls = [_call(each["name"], each["arguments"], names) for each in functions]
        return [*calls, parser.finalize()[0].get("content", "")]


Format = JsonFormat | DescribedFormat


def find_format(tokenizer: "PreTrainedTokenizerBase") -> Format | None:
    """The first that reads the template's examples rightly."""
    template = Template(tokenizer)
    if not template.knows_tools:
        return JsonFormat(OPENING, CLOSING, "\n")
    one, two = template.example_calls(1), template.example_calls(2)  # some take only one
    for candidate in _candidates(one, tokenizer):
        if _count_calls(candidate, one) == 1 and (not two or _count_calls(candidate, two) == 2):
            return candidate
    return None


def new_id() -> str:
    """Nine letters and digits, since Mistral's templates take no other id back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _count_calls(format: Format, example: str) -> int:
    calls = [part for part in format.read(example, EXAMPLE_TOOLS) if isinstance(part, Call)]
    return sum(json.loads(call.arguments) == EXAMPLE["arguments"] for call in calls)


def _candidates(example: str, tokenizer: "PreTrainedTokenizerBase") -> Iterator[Format]:
    for bracket in re.finditer(r"[\[{]", example):
        try:
            value, end = _decode(example, bracket.start())
        except ValueError:
            continue
        before, named, divider = example[: bracket.start()].partition(EXAMPLE["name"])
        opening, closing, divider = before.rstrip(), example[end:].strip(), divider.strip()
        if re.search(rf"\s|{EXAMPLE['name']}|{EXAMPLE_ID}", opening + divider + closing):
            continue  # these would not be the same marks in every call
        format = JsonFormat(opening, closing, before[len(opening) :])
        call = value[0] if value and isinstance(value, list) else value
        if named and opening and divider:
            yield replace(format, divider=divider)
        elif not named and isinstance(call, dict):
            keys = [key for part in EXAMPLE.values() for key in call if call[key] == part]
            if len(keys) == 2:
                yield replace(
                    format, is_list=call is not value, name_key=keys[0], arguments_key=keys[1]
                )
    if tag := re.match(r"<[^<>]+>|\[[^\[\]]+\]", example):
        for described in _response_templates(tokenizer):
            if field := described.get("fields", {}).get("tool_calls"):
                yield DescribedFormat(tag[0], example, field)


def _response_templates(tokenizer: "PreTrainedTokenizerBase") -> Iterator[Json]:
    """The tokenizer's own, and then those that transformers keeps for models without one."""
    yield getattr(tokenizer, "response_template", None) or {}
    try:
        from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    except ImportError:  # its name is private; without it, these formats are refused
        return
    yield from _RESPONSE_TEMPLATE_FALLBACKS.values()


def _call(name: str, arguments: object, names: Collection[str]) -> Call:
    if isinstance(arguments, str):  # some models quote them
        arguments = json.loads(arguments)
    if name not in names or not isinstance(arguments, dict):
        raise ValueError("it is not a call of a known tool")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return Call(name, text.encode(errors="backslashreplace").decode())  # a lone surrogate's escape


def _skip_gap(text: str, start: int) -> int:
    match = _GAP.match(text, start)
    return match.end() if match else start
