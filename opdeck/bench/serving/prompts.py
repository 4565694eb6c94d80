"""Chats of given lengths in tokens, which share a prefix only if they are given one."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

from opdeck.bench.perplexity import default_texts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Chat = list[dict[str, str]]
GREEDY = {"temperature": 0}
# The servers' defaults for top-k differ, so both get llama-server's.
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 40}


class Prompts:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        texts = default_texts()
        prose = " ".join(texts[name] for name in ("story", "science", "manual"))
        words = filter(str.isascii, prose.split())
        self._ids = tokenizer.encode(" ".join(words), add_special_tokens=False)
        self._tokenizer, self._random = tokenizer, random.Random(0)
        self._numbers = iter(self._random.sample(range(10_000, 100_000), 10_000))

    def passage(self, tokens: int) -> str:
        """A text of that length. It begins with a unique number, which defeats prefix caching."""
        number = f"{next(self._numbers)}:"
        rest = tokens - len(self._tokenizer.encode(number, add_special_tokens=False))
        start = self._random.randrange(len(self._ids) - rest)
        return number + str(self._tokenizer.decode(self._ids[start : start + rest]))

    def chat(self, tokens: int, system: str | None = None) -> Chat:
        """A chat whose question has that length. The default system prompt is short and unique."""
        system = system or f"{next(self._numbers)}: Go on with the text."
        return [
            {"role": "system", "content": system},
            {"role": "user", "content": self.passage(tokens)},
        ]

    def encode(self, chat: Chat) -> list[int]:
        encoded = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)
        return list(encoded["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))
