"""The formats in which models write tool calls, and their parsers.

There is no list of models. `find_format` renders an example call with the chat template, derives
candidate formats from that text, and keeps the first one that parses the example back.
"""

import ast
import contextlib
import json
import re
import secrets
import string
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import getitem
from typing import TYPE_CHECKING, NamedTuple

from .messages import Json
from .template import CLOSING, EXAMPLE, EXAMPLE_ID, EXAMPLE_TOOLS, OPENING, Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GAP = re.compile(r"[\s;,]*")
_MALFORMED = (ValueError, KeyError, TypeError, RecursionError)
_TAGGED_EXAMPLE = re.compile(
    r"(<.*?)example_tool(.+?)place(.+?)example place(.+?)count(.+?)3(.+)", re.DOTALL
)
_JSON_TYPES = {int: {"integer", "number"}, float: {"number"}, bool: {"boolean"}}
_JSON_TYPES |= {type(None): {"null"}, list: {"array"}, dict: {"object"}}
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
    """Each call is a JSON object, or all are one JSON list, between two markers.

    If there is no opening marker, the JSON must begin the reply.
    """

    opening: str = ""
    closing: str = ""
    padding: str = ""  # the white space between a marker and the JSON
    is_list: bool = False
    name_key: str = "name"
    arguments_key: str = "arguments"
    divider: str = ""  # if set, a call is written as: name, divider, arguments
    id_mark: str = ""  # if set, this marker and a call id follow the name

    @property
    def bracket(self) -> str:
        return "[" if self.is_list else "{"

    @property
    def marks(self) -> str:
        return f"{self.opening} {self.id_mark} {self.divider} {self.closing}"

    def read(self, text: str, tools: list[Json]) -> Iterator[str | Call]:
        """Splits a text that starts with a call into its calls and the content between them."""
        names = {tool["function"]["name"] for tool in tools}
        return _scan(text, self.opening, partial(self._read_one, names=names))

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
            name = text[start:middle].partition(self.id_mark or self.divider)[0]
            return [_call(name.strip(), value, names)], end
        value, end = _decode(text, start)
        listed = value if isinstance(value, list) else [value]
        return [_call(each[self.name_key], self._arguments_of(each), names) for each in listed], end

    def _arguments_of(self, call: Json) -> object:
        for key in (self.arguments_key, "arguments", "parameters"):
            if key in call:
                return call[key]
        return {} if len(call) == 1 else None


class TaggedFormat:
    """XML-like tags surround the name, and each argument's key and value. Strings are unquoted."""

    def __init__(self, example: re.Match[str], two_calls: str, uses_cdata: bool) -> None:
        head, after_name, before_text, after_value, before_number, tail = example.groups()
        value_end = after_value[: after_value.find(">") + 1]
        before_key, ending = after_value.removeprefix(value_end), tail.removeprefix(value_end)
        after_name = after_name.removesuffix(before_key.lstrip())
        between = two_calls.partition(f"3{value_end}")[2].partition(EXAMPLE["name"])[0]

        self.opening, self.marks = _words(head)[0], example[0]
        self._value_end, self._uses_cdata = value_end.lstrip(), uses_cdata
        self._padding = value_end.removesuffix(self._value_end)
        name = rf"\s*([\w.-]+)\s*{_loosely(after_name)}"
        self._first = re.compile(_loosely(head) + name)
        self._next = re.compile(rf"\s*{_loosely(between or ending + head)}{name}")
        before_value = f"{_loosely(before_text)}|{_loosely(before_number)}"
        self._key = re.compile(rf"\s*{_loosely(before_key)}([^<>\n]+?)(?:{before_value})")
        self._ending = re.compile(rf"\s*{_loosely(ending)}\s*")

    def read(self, text: str, tools: list[Json]) -> Iterator[str | Call]:
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        return _scan(text, self.opening, partial(self._read_one, schemas=schemas))

    def _read_one(self, text: str, start: int, schemas: Json) -> tuple[list[Call], int]:
        calls: list[Call] = []
        end, named = start, self._first.match(text, start)
        with contextlib.suppress(*_MALFORMED):
            while named:
                arguments, at = self._read_arguments(text, named.end(), schemas[named[1]] or {})
                ending, following = self._ending.match(text, at), self._next.match(text, at)
                if not ending and not following:
                    break
                calls.append(_call(named[1], arguments, schemas))
                end, named = ending.end() if ending else at, following
        return calls, end

    def _read_arguments(self, text: str, at: int, schema: Json) -> tuple[Json, int]:
        arguments, properties = {}, schema.get("properties")
        while key := self._key.match(text, at):
            end = text.index(self._value_end, key.end())
            value = text[key.end() : end].removeprefix(self._padding).removesuffix(self._padding)
            if value.startswith("<![CDATA[") and value.endswith("]]>") and self._uses_cdata:
                value = value.removeprefix("<![CDATA[").removesuffix("]]>")
            wanted = properties.get(key[1]) if isinstance(properties, dict) else None
            arguments[key[1]] = _typed(value, _types_of(wanted, schema))
            at = end + len(self._value_end)
        return arguments, at


@dataclass(frozen=True)
class DescribedFormat:
    """A format that one of transformers' response templates describes, and its parser reads."""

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
        # A call that only the end of the text would close was truncated, and does not count.
        closed = [
            event["value"]
            for event in parser.feed(text + "\n\n")
            if event["type"] == "region_close" and event["field"] == "tool_calls"
        ]
        (value,) = closed
        functions = [each["function"] for each in (value if isinstance(value, list) else [value])]
        calls = [_call(each["name"], each["arguments"], names) for each in functions]
        return [*calls, parser.finalize()[0].get("content", "")]


Format = JsonFormat | TaggedFormat | DescribedFormat


def find_format(tokenizer: "PreTrainedTokenizerBase") -> Format | None:
    """The first candidate that parses the template's example calls correctly, if there is one."""
    template = Template(tokenizer)
    if not template.knows_tools:
        return JsonFormat(OPENING, CLOSING, "\n")
    one, two = template.example_calls(1), template.example_calls(2)
    if two == one:  # a template that takes only one call refuses a second, or leaves it out
        two = ""
    for candidate in _candidates(one, two, tokenizer):
        if _count_calls(candidate, one) == 1 and (not two or _count_calls(candidate, two) == 2):
            return candidate
    return None


def new_id() -> str:
    """A call id of nine letters and digits, since Mistral's templates accept no other form."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _count_calls(format: Format, example: str) -> int:
    calls = [part for part in format.read(example, EXAMPLE_TOOLS) if isinstance(part, Call)]
    return sum(json.loads(call.arguments) == EXAMPLE["arguments"] for call in calls)


def _candidates(
    example: str, two_calls: str, tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[Format]:
    """The formats that could have produced `example`: JSON, then tagged, then described ones."""
    for bracket in re.finditer(r"[\[{]", example):
        try:
            value, end = _decode(example, bracket.start())
        except ValueError:
            continue
        before, named, divider = example[: bracket.start()].partition(EXAMPLE["name"])
        id_mark, _, divider = divider.strip().rpartition(EXAMPLE_ID)
        opening, closing = before.rstrip(), example[end:].strip()
        if re.search(rf"\s|{EXAMPLE['name']}|{EXAMPLE_ID}", opening + id_mark + divider + closing):
            continue  # these would not be the same marks in every call
        format = JsonFormat(opening, closing, before[len(opening) :])
        call = value[0] if value and isinstance(value, list) else value
        if named and opening and divider:
            yield replace(format, divider=divider, id_mark=id_mark)
        elif not named and isinstance(call, dict):
            keys = [key for part in EXAMPLE.values() for key in call if call[key] == part]
            if len(keys) == 2:
                yield replace(
                    format, is_list=call is not value, name_key=keys[0], arguments_key=keys[1]
                )
    if (tagged := _TAGGED_EXAMPLE.fullmatch(example)) and EXAMPLE_ID not in example:
        yield TaggedFormat(tagged, two_calls, "CDATA" in str(tokenizer.chat_template))
    if tag := re.match(r"<[^<>]+>|\[[^\[\]]+\]", example):
        for described in _response_templates(tokenizer):
            if field := described.get("fields", {}).get("tool_calls"):
                if "open_pattern" in field:  # Gemma 4's would end a tool's name at a hyphen
                    pattern = field["open_pattern"].replace(r"<name>\w+", r"<name>[\w.-]+")
                    field = field | {"open_pattern": pattern}
                yield DescribedFormat(tag[0], example, field)


def _response_templates(tokenizer: "PreTrainedTokenizerBase") -> Iterator[Json]:
    """The tokenizer's own, and then those that transformers keeps for models without one."""
    yield getattr(tokenizer, "response_template", None) or {}
    try:
        from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
    except ImportError:  # its name is private; without it, these formats are refused
        return
    yield from _RESPONSE_TEMPLATE_FALLBACKS.values()


def _scan(
    text: str, opening: str, read: Callable[[str, int], tuple[list[Call], int]]
) -> Iterator[str | Call]:
    start = 0
    while start < len(text):
        calls, end = read(text, start)
        if calls:
            yield from calls
        else:
            end = text.find(opening, start + 1) if opening else -1
            end = len(text) if end < 0 else end
            yield text[start:end]
        start = end


def _words(marks: str) -> list[str]:
    return marks.replace("><", "> <").split()


def _loosely(marks: str) -> str:
    """A pattern for these marks, with any white space between their tags."""
    return r"\s*".join(map(re.escape, _words(marks)))


def _types_of(schema: object, root: Json) -> set[str]:
    """The JSON types that a schema names, in its alternatives and definitions too."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if not isinstance(each := pending.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        named = each.get("type", [])
        types.update(map(str, named if isinstance(named, list) else [named]))
        if any(isinstance(value, str) for value in [*each.get("enum", ()), each.get("const")]):
            types.add("string")
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in each.get(key, ())]
        if str(each.get("$ref")).startswith("#/"):
            pending.append(reduce(getitem, each["$ref"].split("/")[1:], root))
    return types


def _typed(text: str, types: set[str]) -> object:
    """Parses an unquoted argument as a JSON or Python literal, if the schema allows that type."""
    if types != {"string"}:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(*_MALFORMED, SyntaxError, MemoryError):
                value = parse(text.strip())
                if types & _JSON_TYPES[type(value)] or "string" not in types:
                    return value
    return text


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
