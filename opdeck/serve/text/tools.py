"""Makes a model call tools as a request asks, and finds the calls in its reply.

A grammar enforces `required`, a named function, and the schemas of `strict` tools. Otherwise the
model writes freely, in its own format. Content is sent as it comes, and calls whole, at the end.
What is malformed, cut off or names no tool comes back as content.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .calls import Format, JsonFormat, ToolCall, find_format, new_id
from .detokenizer import unfinished_start
from .grammars import Constraint, Grammars
from .messages import Json, read_tools
from .vocabulary import vocabulary_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class ToolParser:
    """Takes a reply's text in pieces, and gives its content, as strings, and its calls."""

    def __init__(self, format: Format | None, tools: list[Json], is_parallel: bool) -> None:
        self._format, self._tools, self._is_parallel = format, tools, is_parallel
        self._pending = ""  # white space, and what may become an opening
        self._held: list[str] = []  # all from the first opening on

    def push(self, text: str) -> list[str | ToolCall]:
        if self._format is None:
            return [text] if text else []
        if self._held:
            self._held.append(text)
            return []
        text, opening = self._pending + text, self._format.opening
        if opening:
            is_open = opening in text
            start = text.find(opening) if is_open else unfinished_start(text, opening)
        else:
            start, is_open = 0, text.lstrip().startswith(("{", "["))
            if text.strip() and not is_open:
                self._format, self._pending = None, ""
                return [text]
        content = text[:start].rstrip()
        self._pending = text[len(content) :]
        if is_open:
            self._held, self._pending = [text[start:]], text[len(content) : start]
        return [content] if content else []

    def finish(self) -> list[str | ToolCall]:
        parts: list[str | ToolCall] = []
        count, gap = 0, self._pending
        if self._format is None or not self._held:
            return [gap] if gap else []
        for part in self._format.read("".join(self._held), self._tools):
            if isinstance(part, str):
                if part:
                    parts.append(gap + part)
                    gap = ""
                continue
            parts.append(ToolCall(count, new_id(), *part))
            count += 1
            if not self._is_parallel:  # the reply ends here
                break
        return parts


@dataclass(frozen=True)
class ToolUse:
    tools: list[Json] | None = None  # for `Prompts.chat`
    constraint: Constraint | None = None
    shown: frozenset[int] = frozenset()  # for `Detokenizer`: the special tokens that mark calls
    format: Format | None = None
    is_parallel: bool = True

    def parser(self) -> ToolParser:
        return ToolParser(self.format, self.tools or [], self.is_parallel)


class Tools:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", grammars: Grammars) -> None:
        self._grammars = grammars
        self._vocabulary = vocabulary_of(tokenizer)
        self._format = find_format(tokenizer)

    def prepare(
        self,
        tools: Sequence[Json] | None,
        tool_choice: str | Json | None = None,
        parallel_tool_calls: bool | None = None,
    ) -> ToolUse:
        functions = read_tools(tools)
        if tool_choice == "none" or (not functions and tool_choice in (None, "auto")):
            return ToolUse()
        is_parallel = parallel_tool_calls is not False
        format, constraint = self._format, None
        if tool_choice in (None, "auto"):
            if format is None:
                raise ValueError(
                    "this model writes tool calls in a format that opdeck cannot read: set "
                    "tool_choice to 'required' or 'none', or name a function"
                )
        else:
            if tool_choice != "required":
                name = _chosen_name(tool_choice, functions)
                functions, is_parallel = {name: functions[name]}, False
            elif not functions:
                raise ValueError("tool_choice is 'required', but there are no tools")
            format = format if isinstance(format, JsonFormat) else JsonFormat()
            constraint = self._grammars.lark(self._grammar(format, functions, is_parallel))
        marks = self._vocabulary.control_pattern.findall(format.marks)
        shown = frozenset(self._vocabulary.controls[mark] for mark in marks)
        return ToolUse(list(tools or ()), constraint, shown, format, is_parallel)

    def _grammar(self, format: JsonFormat, functions: dict[str, Json], is_parallel: bool) -> str:
        text = self._grammars.text_rule
        opening = text(format.opening + format.padding)
        closing = text(format.padding + format.closing) if format.closing else ""
        if format.is_list:
            more = '(", " call)*' if is_parallel else ""
            rules = [f'start: {opening} "[" call {more} "]" {closing}']
        else:
            more = r'("\n" block)*' if is_parallel and format.opening else ""
            rules = [f"start: block {more}", f"block: {opening} call {closing}"]
        choices = []
        for index, (name, function) in enumerate(functions.items()):
            head = json.dumps({format.name_key: name, format.arguments_key: None})
            choices.append(f'{json.dumps(head.removesuffix("null}"))} arguments{index} "}}"')
            schema = function.get("parameters") or _NO_PARAMETERS
            if schema.get("type", "object") != "object":
                raise ValueError(f"the parameters of {name} must have the type 'object'")
            rule = self._grammars.schema_rule(schema | {"type": "object"})
            rules.append(f"arguments{index}: {rule}")
        return "\n".join([*rules, f"call: {' | '.join(choices)}"])


def _chosen_name(tool_choice: object, functions: dict[str, Json]) -> str:
    function = tool_choice.get("function") if isinstance(tool_choice, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError("tool_choice must be 'none', 'auto' or 'required', or name a function")
    if name not in functions:
        raise ValueError(f"tool_choice names {name!a}, which is not among the tools")
    return name
