"""Facts that are computed once for a tokenizer: its control tokens, and each token's bytes."""

import abc
import copy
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
            is_fast = isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer)
            _known[tokenizer] = (FastVocabulary if is_fast else PythonVocabulary)(tokenizer)
        return _known[tokenizer]


class Vocabulary(abc.ABC):
    """Control tokens are the special tokens, and the added tags that structure a chat."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.chat_template = tokenizer.chat_template
        added = tokenizer.added_tokens_decoder
        special = {id for id, token in added.items() if token.special}
        self.special_ids = frozenset({*special, *tokenizer.all_special_ids})
        template_text = Template(tokenizer).own_text
        self.controls = {
            token.content: id
            for id, token in added.items()
            if _is_control(token.content, id in self.special_ids, template_text)
        }
        longest_first = sorted(self.controls, key=len, reverse=True)
        self.control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._bytes: dict[int, bytes] = {}

    @abc.abstractmethod
    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Encodes as the tokenizer does, so that a typed control token becomes that token."""

    @abc.abstractmethod
    def encode_ordinary(self, texts: list[str]) -> list[list[int]]:
        """Adds the tokenizer's special tokens, and encodes typed control tokens as text."""

    @abc.abstractmethod
    def encode_pieces(self, pieces: list[str]) -> list[int]:
        """Encodes alternating texts and control tokens, as `control_pattern.split` gives them."""

    def control_ids_in(self, text: str) -> set[int]:
        """The ids of the control tokens that occur in `text`."""
        return {self.controls[token] for token in self.control_pattern.findall(text)}

    def token_bytes(self, id: int) -> bytes:
        """What the token adds in the middle of a text. An id that has no token adds nothing."""
        if (found := self._bytes.get(id)) is None:
            if not 0 <= id < 2**32 or (token := self._token(id)) is None:
                return b""
            found = self._bytes[id] = self._spell(token)
        return found

    def first_bytes(self, id: int) -> bytes:
        """What it adds at the start of a text, where some decoders drop a space."""
        data, alone = self.token_bytes(id), self._join([self._token(id) or ""])
        return alone.encode() if "\ufffd" not in alone + data.decode(errors="replace") else data

    def _spell(self, token: str) -> bytes:
        # Between two neighbours, a decoder treats it as neither the first nor the last.
        return self._join(["a", token, "a"])[1:].removesuffix(self._join(["a", "a"])[1:]).encode()

    @abc.abstractmethod
    def _token(self, id: int) -> str | None: ...

    @abc.abstractmethod
    def _join(self, tokens: list[str]) -> str: ...


class PythonVocabulary(Vocabulary):
    """For a tokenizer that is written in Python, as ByT5's and Marian's are."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        super().__init__(tokenizer)
        self._tokenizer = copy.copy(tokenizer)  # `_known` must not keep its own key alive
        self._typable = set(self.controls.values()) - {tokenizer.unk_token_id}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_ordinary(self, texts: list[str]) -> list[list[int]]:
        return [self._tokenizer.build_inputs_with_special_tokens(self._plain(x)) for x in texts]

    def encode_pieces(self, pieces: list[str]) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(pieces):
            ids += [self.controls[piece]] if index % 2 else self._plain(piece)
        return ids

    def _plain(self, text: str) -> list[int]:
        ids = self.encode(text, add_special_tokens=False)
        if not self._typable.isdisjoint(ids):  # this way splits the other added tokens too
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            ids = self._tokenizer.encode(text, **options)
        if found := self._typable.intersection(ids):
            raise ValueError(
                f"this model's tokenizer cannot keep {self._token(min(found))} as text"
            )
        return ids

    def _spell(self, token: str) -> bytes:
        data = super()._spell(token)
        # A byte that is no character by itself is dropped or replaced.
        if data in (b"", "\ufffd".encode()) and re.fullmatch("[\x80-\xff]", token):
            return token.encode("latin-1")
        match = _BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(match[1]) if match else data

    def _token(self, id: int) -> str | None:
        if id >= self._tokenizer.vocab_size and id not in self._tokenizer.added_tokens_decoder:
            return None
        return self._tokenizer.convert_ids_to_tokens([id])[0]

    def _join(self, tokens: list[str]) -> str:
        return self._tokenizer.convert_tokens_to_string(tokens)


class FastVocabulary(Vocabulary):
    """For a tokenizer of the tokenizers library.

    `_whole` is a private copy of it, on which no other code can enable padding or truncation.
    `sealed` has the same ids, but renames its control tokens to random strings, so that no client's
    text can produce one.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        super().__init__(tokenizer)
        self._whole = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._whole.no_padding()
        self._whole.no_truncation()
        self._secret = secrets.token_hex(12)
        self._sealed: Tokenizer | None = None
        self._sealing = threading.Lock()
        decoder = self._whole.decoder
        steps = decoder.__getstate__().decode() if decoder else ""
        self._has_byte_tokens = '"ByteFallback"' in steps
        self._byte_of = _byte_alphabet() if '"ByteLevel"' in steps else {}

    @property
    def sealed(self) -> Tokenizer:
        with self._sealing:
            if self._sealed is None:
                self._sealed = self._seal()
            return self._sealed

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self._whole, [text], add_special_tokens)[0]

    def encode_ordinary(self, texts: list[str]) -> list[list[int]]:
        return _encode(self.sealed, texts, add_special_tokens=True)

    def encode_pieces(self, pieces: list[str]) -> list[int]:
        named = list(pieces)
        named[1::2] = map(self._secret_name, pieces[1::2])
        return _encode(self.sealed, ["".join(named)], add_special_tokens=False)[0]

    def _secret_name(self, control: str) -> str:
        return f"<{self._secret}{self.controls[control]}>"

    def _seal(self) -> Tokenizer:
        names = {control: self._secret_name(control) for control in self.controls}
        state = json.loads(self._whole.to_str())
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
        data = super()._spell(token)
        if "\ufffd".encode() in data and all(letter in self._byte_of for letter in token):
            return bytes(self._byte_of[letter] for letter in token)
        return data

    def _token(self, id: int) -> str | None:
        return self._whole.id_to_token(id)

    def _join(self, tokens: list[str]) -> str:
        decoder = self._whole.decoder
        return decoder.decode(tokens) if decoder else " ".join(tokens)


def _encode(tokenizer: Tokenizer, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    """Uses the batch method even for one text, because that one releases the GIL."""
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    return [encoding.ids for encoding in encodings]


def _is_control(token: str, is_special: bool, template_text: str) -> bool:
    """Other added tokens, such as runs of spaces, new words or HTML's tags, are ordinary text."""
    if len(token.strip()) < 2:
        return False
    is_tag = not token.strip()[0].isalnum() and re.search(r"[^\W\d_]", token) is not None
    return is_special or token.startswith(("<|", "<｜")) or (is_tag and token in template_text)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level tokens spell a visible byte as itself, and the others from U+0100 on, in order."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(letter) for letter in letters if ord(letter) < 256]
    return dict(zip(letters, visible + sorted(set(range(256)) - set(visible)), strict=True))
