"""What is worked out once for a tokenizer: its control tokens, and each token's bytes."""

import json
import re
import secrets
import threading
import weakref
from typing import TYPE_CHECKING

from tokenizers import Tokenizer, pre_tokenizers

from .template import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_known: "weakref.WeakKeyDictionary[PreTrainedTokenizerBase, Vocabulary]"
_known = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def vocabulary_of(tokenizer: "PreTrainedTokenizerBase") -> "Vocabulary":
    with _lock:
        if tokenizer not in _known or _known[tokenizer].chat_template != tokenizer.chat_template:
            _known[tokenizer] = Vocabulary(tokenizer)
        return _known[tokenizer]


class Vocabulary:
    """Control tokens are the special ones, and the added tags that shape a chat.

    `whole` is a copy of the tokenizer that no other code sets to pad or truncate. `sealed` has the
    same ids, but knows its control tokens only by secret names, so that no text can make one.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
            kind = type(tokenizer).__name__
            raise ValueError(f"serving needs a tokenizer of the tokenizers library, not {kind}")
        self.chat_template = tokenizer.chat_template
        self.whole = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.whole.no_padding()
        self.whole.no_truncation()
        added = self.whole.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        wording = Template(tokenizer).wording
        self.controls = {
            token.content: id
            for id, token in added.items()
            if _is_control(token.content, token.special, wording)
        }
        longest_first = sorted(self.controls, key=len, reverse=True)
        self.control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        self._secret = secrets.token_hex(12)
        self._sealed: Tokenizer | None = None
        self._sealing = threading.Lock()
        self._bytes: dict[int, bytes] = {}
        decoder = self.whole.decoder
        steps = decoder.__getstate__().decode() if decoder else ""
        self._has_byte_tokens = '"ByteFallback"' in steps
        self._byte_of = _byte_alphabet() if '"ByteLevel"' in steps else {}

    @property
    def sealed(self) -> Tokenizer:
        with self._sealing:
            if self._sealed is None:
                self._sealed = self._seal()
            return self._sealed

    def secret_name(self, control: str) -> str:
        return f"<{self._secret}{self.controls[control]}>"

    def token_bytes(self, id: int) -> bytes:
        """What the token adds in the middle of a text. An id that has no token adds nothing."""
        if (found := self._bytes.get(id)) is None:
            if not 0 <= id < 2**32 or (token := self.whole.id_to_token(id)) is None:
                return b""
            found = self._bytes[id] = self._spell(token)
        return found

    def first_bytes(self, id: int) -> bytes:
        """What it adds at the start of a text, where some decoders drop a space."""
        text = self.whole.decode([id], skip_special_tokens=False)
        return self.token_bytes(id) if "\ufffd" in text else text.encode()

    def _seal(self) -> Tokenizer:
        names = {control: self.secret_name(control) for control in self.controls}
        state = json.loads(self.whole.to_str())
        for token in state["added_tokens"]:
            if token["content"] in names:
                name = names[token["content"]]
                token.update(content=name, special=True, normalized=False, single_word=False)
        # Pieces and merges can spell a control token too, as T5's do.
        model = state["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): id for piece, id in model["vocab"].items()}
        else:
            model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [
                (left, right)
                for left, right in model["merges"]
                if left not in names and right not in names and left + right not in names
            ]
        return Tokenizer.from_str(json.dumps(state))

    def _spell(self, token: str) -> bytes:
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if (decoder := self.whole.decoder) is None:
            return f" {token}".encode()
        # Between two neighbours, a decoder treats it as neither the first nor the last.
        text = decoder.decode(["a", token, "a"])[1:].removesuffix(decoder.decode(["a", "a"])[1:])
        if "\ufffd" in text and all(letter in self._byte_of for letter in token):
            return bytes(self._byte_of[letter] for letter in token)
        return text.encode()


def _is_control(token: str, is_special: bool, wording: str) -> bool:
    """Other added tokens, such as runs of spaces, new words or HTML's tags, are ordinary text."""
    if len(token.strip()) < 2:
        return False
    is_tag = not token.strip()[0].isalnum() and re.search(r"[^\W\d_]", token) is not None
    return is_special or token.startswith(("<|", "<｜")) or (is_tag and token in wording)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level tokens spell a visible byte as itself, and the others from U+0100 on, in order."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(letter) for letter in letters if ord(letter) < 256]
    return dict(zip(letters, visible + sorted(set(range(256)) - set(visible)), strict=True))
