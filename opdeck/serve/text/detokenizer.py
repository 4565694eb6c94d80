"""Incremental detokenization, with stop strings.

It concatenates each token's bytes. The tokenizers library's `DecodeStream` is not used: it decodes
a run of invalid UTF-8 again for each token, and raises if a byte changes text that it has returned.
"""

import codecs
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from .messages import check_text
from .vocabulary import vocabulary_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Detokenizer:
    """Returns, piece by piece, the text that new tokens add to the prompt, up to a stop string.

    Without `prompt_ids`, the tokens begin a new text, as a chat's reply does. Special tokens are
    skipped, except for those in `shown`. Invalid UTF-8 becomes U+FFFD.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        prompt_ids: Sequence[int] = (),
        stop: Sequence[str] = (),
        shown: Collection[int] = (),
    ) -> None:
        if isinstance(stop, str) or not all(isinstance(each, str) and each for each in stop):
            raise ValueError("stop must be a list of strings, none of them empty")
        check_text(stop, "a stop string")
        self.is_stopped = False
        self._vocabulary = vocabulary_of(tokenizer)
        self._stop, self._shown, self._held = stop, shown, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = all(map(self._is_skipped, prompt_ids))
        for id in prompt_ids[-3:]:  # they may end inside a character
            if not self._is_skipped(id):
                self._decoder.decode(self.token_bytes(id))

    def push(self, token_id: int) -> str:
        """The text that is now safe to send: whole characters that cannot begin a stop string."""
        if self.is_stopped or self._is_skipped(token_id):
            return ""
        data = self.token_bytes(token_id)
        if self._is_first and data:
            self._is_first, data = False, self._vocabulary.first_bytes(token_id)
        return self._release(self._decoder.decode(data))

    def finish(self) -> str:
        """The text that was held back."""
        if self.is_stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def token_bytes(self, token_id: int) -> bytes:
        """Any token's bytes, with its leading space. They may be a part of a character."""
        return self._vocabulary.token_bytes(token_id)

    def token_text(self, token_id: int) -> str:
        r"""A part of a character is written as OpenAI writes it: `bytes:\xe2\x80`."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _is_skipped(self, id: int) -> bool:
        return id in self._vocabulary.special_ids and id not in self._shown

    def _release(self, text: str) -> str:
        if not self._stop:
            return text
        text = self._held + text
        # The stop string that ends first wins, so the result is independent of token boundaries.
        found = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            self.is_stopped, self._held = True, ""
            return text[: min(found)[1]]
        end = min(unfinished_start(text, stop) for stop in self._stop)
        self._held = text[end:]
        return text[:end]


def unfinished_start(text: str, word: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `word`, or `len(text)`."""
    start = text.find(word[0], max(len(text) - len(word) + 1, 0))
    while start >= 0 and not word.startswith(text[start:]):
        start = text.find(word[0], start + 1)
    return len(text) if start < 0 else start
