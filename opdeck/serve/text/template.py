"""A model's chat template. What it supports is found by rendering example chats.

If it does not render tools, calls and results, they are written into the messages. The tools then
go into the system message, with an instruction to call them as JSON between <tool_call> tags.
"""

import inspect
import json
import re
import secrets
from typing import TYPE_CHECKING

from .messages import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OPENING, CLOSING = "<tool_call>", "</tool_call>"
EXAMPLE: Json = {"name": "example_tool", "arguments": {"place": "example place", "count": 3}}

_PROPERTIES = {
    "place": {"type": "string", "description": "Where."},
    "count": {"type": "integer", "description": "How many."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_FUNCTION = {"name": EXAMPLE["name"], "description": "example purpose", "parameters": _PARAMETERS}
EXAMPLE_TOOLS: list[Json] = [{"type": "function", "function": _FUNCTION}]

EXAMPLE_ID = "a1b2c3d4e"  # Mistral's templates take only nine letters and digits
_SYSTEM = {"role": "system", "content": "example rule"}
_QUESTION = {"role": "user", "content": "example question"}
_ANSWER = {"role": "assistant", "content": "example answer"}
_CALLS = [{"id": EXAMPLE_ID, "type": "function", "function": EXAMPLE}]
_CALL: Json = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_RESULT = {"role": "tool", "content": "example result", "tool_call_id": EXAMPLE_ID}
_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, answer in this form, and its result will be sent to you:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


class Template:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        sources = tokenizer.chat_template or ""
        self.source = "\n".join(sources.values()) if isinstance(sources, dict) else sources
        self._takes_parts = False  # whether it wants each content as a list of parts
        if _QUESTION["content"] not in self._try([_QUESTION]):
            self._takes_parts = True  # for the trial on the next line
            self._takes_parts = _QUESTION["content"] in self._try([_QUESTION])
        self._shows_system = _SYSTEM["content"] in self._try([_SYSTEM, _QUESTION])
        used = self._try([_QUESTION, _CALL, _RESULT], EXAMPLE_TOOLS)
        self.knows_tools = all(f"example {word}" in used for word in ("purpose", "place", "result"))
        # The rendered examples show the tags that its source only assembles from pieces.
        self.own_text = self.source + used + self._try([_QUESTION, _ANSWER, _QUESTION])

    def example_calls(self, count: int) -> str:
        """The text of an assistant turn with `count` example calls, or "" if that is unknown."""
        calling = _CALL | {"tool_calls": _CALLS * count}
        answered = self._try([_QUESTION, _ANSWER], EXAMPLE_TOOLS, add_generation_prompt=False)
        called = self._try([_QUESTION, calling], EXAMPLE_TOOLS, add_generation_prompt=False)
        before, found, after = (each.strip() for each in answered.partition(_ANSWER["content"]))
        if not found or not called.strip().startswith(before):
            return ""
        return called.strip().removeprefix(before).removesuffix(after).strip()

    def check_options(self, options: Json) -> None:
        taken = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        words = set(re.findall(r"\w+", self.source))
        for name in options:
            if name in taken or name in self._tokenizer.special_tokens_map or name not in words:
                raise ValueError(f"the model's chat template has no option {name!a}")

    def adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """Writes tools, calls and results into the messages, if the template cannot show them."""
        if self.knows_tools:
            return messages, tools
        adapted: list[Json] = []
        for index, message in enumerate(messages):
            lines = [message["content"]] if message["content"] else []
            for call in message.get("tool_calls", ()):
                lines += [OPENING, _to_json(call["function"]), CLOSING]
            if message["role"] == "tool":
                message, lines = {"role": "user"}, ["<tool_response>", *lines, "</tool_response>"]
            if message["role"] == "user" and index and messages[index - 1]["role"] == "tool":
                lines.insert(0, adapted.pop()["content"])  # many templates need alternation
            adapted.append({**message, "content": "\n".join(lines)})
            adapted[-1].pop("tool_calls", None)
        if tools:
            listed = "\n".join(_to_json(tool["function"]) for tool in tools)
            instructions = _INSTRUCTIONS.format(tools=listed)
            if self._shows_system and adapted[0]["role"] != "system":
                adapted.insert(0, {"role": "system", "content": instructions})
            else:
                adapted[0]["content"] += f"\n\n{instructions}"
        return adapted, []

    def render(self, messages: list[Json], tools: list[Json], options: Json) -> str:
        if not self.source:
            raise ValueError("this model has no chat template: ask it for a plain completion")
        if self._takes_parts:
            messages = [
                each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages
            ]
        options = {"add_generation_prompt": True, **options}
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template refuses this chat: {error}") from error
        return str(text)

    def left_out(self, messages: list[Json], tools: list[Json], options: Json) -> str:
        """Names a part of the chat that the template drops, or returns "".

        A template may drop the assistant's earlier reasoning, and its text beside a tool call.
        """
        # The template may move or reword a part, so each gets a label that can be found.
        secret = secrets.randbits(64)
        parts: dict[str, str] = {}

        def label(holder: Json, key: str, part: str) -> Json:
            mark = f"{secret}x{len(parts)}x"
            parts[mark] = part
            return holder | {key: f"{holder.get(key) or ''}{mark}"}

        def label_function(entry: Json, key: str, part: str) -> Json:
            return entry | {"function": label(entry["function"], key, part)}

        tools = [label_function(tool, "description", "the tools") for tool in tools]
        labelled = []
        for message in messages:
            role = message["role"]
            if "tool_calls" in message:
                part = "a tool call" if len(message["tool_calls"]) == 1 else "parallel tool calls"
                calls = [label_function(call, "name", part) for call in message["tool_calls"]]
                message = message | {"tool_calls": calls}
            elif message["content"].strip():
                message = label(message, "content", f"a message with the role {role!r}")
            if message.get("name") and role != "tool":  # a result's name only repeats its call's
                message = label(message, "name", "the `name` of a message")
            labelled.append(message)
        shown = set(re.findall(rf"{secret}x\d+x", self.render(labelled, tools, options)))
        return next((part for mark, part in parts.items() if mark not in shown), "")

    def _try(self, messages: list[Json], tools: list[Json] | None = None, **options: bool) -> str:
        try:
            return self.render(messages, tools or [], options)
        except ValueError:
            return ""


def _to_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
