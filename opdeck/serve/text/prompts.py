"""Turns a client's chat or text into token ids.

In a chat, only the template may produce control tokens. Any that a client types are encoded as
text, so that a message cannot forge a role. A plain completion's author writes the whole prompt, so
there they count as tokens.
"""

import re
import secrets
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from .messages import Json, check_text, read_messages, read_tools
from .template import Template
from .vocabulary import vocabulary_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Value = TypeVar("Value")

# Templates look up these keys in calls and tools, so they are never masked.
_KEYWORDS = {"id", "type", "function", "name", "arguments", "description", "parameters"}
_KEYWORDS |= {"properties", "required", "items", "enum"}


class Prompts:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._vocabulary = vocabulary = vocabulary_of(tokenizer)
        self._template = Template(tokenizer)
        self._beginning = tokenizer.bos_token_id
        self._control_ids = frozenset(vocabulary.controls.values())

        # A template may join, trim or split a client's strings, so searching them for control
        # tokens would miss some. But any token that a client contributes to gets either a bracket
        # or its whole name from the client's text. So those are what `_Mask` hides.
        ends = {letter for token in vocabulary.controls for letter in (token[0], token[-1])}
        brackets = {letter for letter in ends if not re.match(r"""[\w\s"'\\]""", letter)}
        bare = [token for token in vocabulary.controls if token[0] not in brackets]
        self._risky = re.compile("|".join(map(re.escape, [*bare, *brackets])) or "(?!)")
        self._names = set(map(_name_in, vocabulary.controls)) - _KEYWORDS - {""}
        self._literals = set(re.findall(r"""["'](\w+)["']""", self._template.source))

    def chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        template_options: Json | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next message."""
        options = template_options or {}
        check_text(options, "a template option")
        self._template.check_options(options)
        read_tools(tools)
        chat, listed = self._template.adapt(read_messages(messages), list(tools or ()))

        # With the client's part masked, every control token in the text is the template's own.
        mask = _Mask(self._risky, self._names)
        masked_chat = [
            {key: value if key == "role" else mask.hide(value) for key, value in message.items()}
            for message in chat
        ]
        masked_options = {
            name: value if isinstance(value, str) and value in self._literals else mask.hide(value)
            for name, value in options.items()
        }
        masked = masked_chat, mask.hide(listed), masked_options
        pieces = self._vocabulary.control_pattern.split(self._template.render(*masked))

        # If the unmasked chat has no other control tokens, use the ids of `apply_chat_template`.
        if not self._template.left_out(chat, listed, options):
            text = self._template.render(chat, listed, options)
            ids = self._vocabulary.encode(text, add_special_tokens=False)
            own = [self._vocabulary.controls[control] for control in pieces[1::2]]
            if [id for id in ids if id in self._control_ids] == own:
                return ids
        elif missing := self._template.left_out(*masked):
            raise ValueError(f"the model's chat template leaves {missing} out of this chat")
        pieces[0::2] = map(mask.reveal, pieces[0::2])
        return self._vocabulary.encode_pieces(pieces)

    def completion(self, text: str) -> list[int]:
        """Encodes a prompt with the tokenizer's special tokens, but never with two BOS tokens."""
        encode = partial(self._vocabulary.encode, add_special_tokens=True)
        ids = encode(*_checked([text], "the prompt"))
        if ids[:2] == [self._beginning] * 2 and encode("")[:1] == ids[:1]:
            return ids[1:]
        return ids

    def encode_inputs(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes texts to embed. The tokenizer adds its special tokens; typed ones stay text."""
        return self._vocabulary.encode_ordinary(_checked(texts, "the input"))


class _Mask:
    """Replaces risky characters by digits, which survive JSON escaping, trimming and casing."""

    def __init__(self, risky: re.Pattern[str], names: set[str]) -> None:
        self._risky, self._names = risky, names
        self._longest = max(map(len, names), default=0)
        self._secret = f"9{secrets.randbelow(10**18):018}"

    def hide(self, value: Value) -> Value:
        hidden: object = value
        if isinstance(value, str):
            name = _name_in(value)
            if len(name) <= self._longest and name in self._names:
                before, _, after = value.partition(name[0])
                hidden = self.hide(before) + self._number(name[0]) + self._hide_risky(after)
            else:
                hidden = self._hide_risky(value)
        elif isinstance(value, dict):
            hidden = {self.hide(key): self.hide(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            hidden = [self.hide(item) for item in value]
        return cast(Value, hidden)

    def reveal(self, text: str) -> str:
        return re.sub(self._secret + r"(\d{7})", lambda match: chr(int(match[1])), text)

    def _hide_risky(self, text: str) -> str:
        return self._risky.sub(lambda match: self._number(match[0][0]) + match[0][1:], text)

    def _number(self, letter: str) -> str:
        return f"{self._secret}{ord(letter):07}"


def _name_in(text: str) -> str:
    """From its first letter or digit to its last: im_end for <|im_end|>."""
    match = re.search(r"\w(.*\w)?", text, re.DOTALL)
    return match[0] if match else ""


def _checked(texts: Sequence[str], where: str) -> list[str]:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{where} must be text")
    check_text(texts, where)
    return list(texts)
