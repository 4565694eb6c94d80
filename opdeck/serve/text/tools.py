"""Makes a model call tools as a request asks, and finds the calls in its reply.

A grammar enforces `required`, a named function, and the schemas of `strict` tools. Otherwise the
model writes freely, in its own format. Content is streamed as it comes, and calls are sent whole,
at the end. A call that is malformed, truncated or names no tool comes back as content. If the
model's format cannot be parsed, `auto` is refused, and a required call is generated as plain JSON.

With `auto` and a `response_format`, a reply is either calls or an answer in that format. This needs
a model whose calls are JSON after an opening marker. The prompt should ask for the format: prose is
masked, so a model that would answer in prose may call a tool again instead.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .calls import Format, JsonFormat, ToolCall, find_format, new_id
from .detokenizer import unfinished_start
from .grammars import WHITESPACE, Constraint, Grammars
from .messages import Json, read_tools
from .vocabulary import vocabulary_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OBJECT = {"type": "object"}


class ToolParser:
    """Takes a reply's text in pieces, and gives its content, as strings, and its calls."""

    def __init__(self, format: Format | None, tools: list[Json], is_parallel: bool) -> None:
        self._format, self._tools, self._is_parallel = format, tools, is_parallel
        self._pending = ""  # white space, and what may become an opening
        self._held: list[str] = []  # everything from the first opening marker on

    def push(self, text: str) -> list[str | ToolCall]:
        if self._format is None:
            return [text] if text else []
        if self._held:
            self._held.append(text)
            return []
        text, opening = self._pending + text, self._format.opening
        if isinstance(self._format, JsonFormat) and not opening:
            start, is_open = 0, text.lstrip().startswith(self._format.bracket)
            if text.strip() and not is_open:
                self._format, self._pending = None, ""
                return [text]
        else:
            is_open = opening in text
            start = text.find(opening) if is_open else unfinished_start(text, opening)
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
        answer: Json | None = None,
    ) -> ToolUse:
        """`answer` is the `response_format` schema, which applies if the model calls no tool."""
        functions = read_tools(tools)
        if tool_choice == "none" or (not functions and tool_choice in (None, "auto")):
            return ToolUse()
        is_parallel = parallel_tool_calls is not False
        format, constraint = self._format, None
        if tool_choice in (None, "auto") and answer is not None:
            if not (isinstance(format, JsonFormat) and format.opening):
                raise ValueError(
                    "this model does not support tool_choice 'auto' with a response_format: "
                    "set tool_choice to 'none' or 'required', or name a function"
                )
            constraint = self._constrain(format, functions, is_parallel, True, answer)
        elif tool_choice in (None, "auto"):
            is_strict = any(function.get("strict") for function in functions.values())
            if format is None or (is_strict and not isinstance(format, JsonFormat)):
                action = "enforce strict schemas in" if format else "read"
                raise ValueError(
                    f"opdeck cannot {action} this model's own format of tool calls: "
                    "set tool_choice to 'required', or name a function"
                )
            if is_strict and isinstance(format, JsonFormat):
                constraint = self._constrain(format, functions, is_parallel, is_forced=False)
        else:
            if tool_choice != "required":
                name = _chosen_name(tool_choice, functions)
                functions, is_parallel = {name: functions[name]}, False
            elif not functions:
                raise ValueError("tool_choice is 'required', but there are no tools")
            format = format if isinstance(format, JsonFormat) else JsonFormat()
            constraint = self._constrain(format, functions, is_parallel, is_forced=True)
        shown = self._vocabulary.control_ids_in(format.marks) - set(self._grammars.end_ids)
        return ToolUse(list(tools or ()), constraint, frozenset(shown), format, is_parallel)

    def _constrain(
        self,
        format: JsonFormat,
        functions: dict[str, Json],
        is_parallel: bool,
        is_forced: bool,
        answer: Json | None = None,
    ) -> Constraint:
        """The grammar of the calls. Unless `is_forced`, it starts only at an opening marker."""
        text = self._grammars.text_rule
        opening = text(format.opening + format.padding)
        closing = text(format.padding + format.closing) if format.closing else ""
        rules = [f"SPACE: /{WHITESPACE}/"]
        first = opening if is_forced else "SPACE?"
        if format.is_list:
            more = '(", " call)*' if is_parallel else ""
            rules.append(f'start: {first} "[" SPACE? call {more} "]" {closing}')
        else:
            more = rf'("\n"? {opening} call {closing})*' if is_parallel and opening else ""
            rules.append(f"start: {first} call {closing} {more}")
        if answer is not None:
            rules[-1] += f" | answer\nanswer: {self._grammars.schema_rule(answer)}"

        choices = []
        for index, (name, function) in enumerate(functions.items()):
            if format.id_mark:
                head = f"{text(name + format.id_mark)} /[a-zA-Z0-9]{{9}}/ {text(format.divider)}"
            elif format.divider:
                head = text(name + format.divider)
            else:
                head = text(f'"{format.name_key}": "{name}", "{format.arguments_key}":')
            choices.append(f'{head} " "? arguments{index}')
            schema = _parameters_of(function) if is_forced or function.get("strict") else {}
            rules.append(f"arguments{index}: {self._grammars.schema_rule(schema | _OBJECT)}")
        choice = f"({' | '.join(choices)})"
        space = "" if is_forced else "SPACE?"
        rules.append(f"call: {choice}" if format.divider else f'call: "{{" {space} {choice} "}}"')

        trigger = re.escape(format.opening) or rf"\A\s*(?={re.escape(format.bracket)})"
        waited = None if is_forced else re.compile(trigger.encode())
        return self._grammars.lark("\n".join(rules), waited)


def _parameters_of(function: Json) -> Json:
    schema = function.get("parameters") or {"additionalProperties": False}
    if schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of {function['name']} must have the type 'object'")
    return schema


def _chosen_name(tool_choice: object, functions: dict[str, Json]) -> str:
    function = tool_choice.get("function") if isinstance(tool_choice, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError("tool_choice must be 'none', 'auto' or 'required', or name a function")
    if name not in functions:
        raise ValueError(f"tool_choice names {name!a}, which is not among the tools")
    return name
