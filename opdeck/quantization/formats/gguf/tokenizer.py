"""Builds a `tokenizers.Tokenizer` that gives llama.cpp's ids from a GGUF file's vocabulary.

It uses only that library's own components, so that a saved copy opens without opdeck. Three kinds
are read: SentencePiece (`llama`), byte-level BPE (`gpt2`) and Gemma 4's BPE (`gemma4`).
"""

import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from .header import Value
from .keys import Keys
from .pre_tokenizers import PRE_TOKENIZERS
from .vocabulary import ADDED_TYPES, SPACE, USER_DEFINED, Vocabulary

_NAMED_ROLES = ("bos", "eos", "unknown", "padding")
# llama.cpp reads these for other kinds of tokenizer only, or not at all.
_WITHOUT_EFFECT = (
    *("merges", "scores", "pre", "add_space_prefix", "token_type_count"),
    *("precompiled_charsmap", "remove_extra_whitespaces", "clean_spaces"),
    *("normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents"),
)
_OTHER_ROLES = re.compile(r"add_\w+_token|\w+_token_id")


class StoredTokenizer(NamedTuple):
    tokenizer: Tokenizer
    texts: dict[str, str | None]  # of the token that has each role, if it is a special one
    added: list[str]  # the roles whose tokens it adds to each text
    chat_template: str | dict[str, str] | None  # one, or several by name


def read_tokenizer(metadata: Mapping[str, Value]) -> StoredTokenizer:
    vocabulary = Vocabulary(metadata)
    keys = vocabulary.keys
    builders = {"llama": _sentencepiece, "gpt2": _byte_level, "gemma4": _gemma4}
    if vocabulary.model not in builders:
        raise keys.refusal("model", f"opdeck reads the tokenizers {', '.join(builders)}")
    _check_tokens(vocabulary)
    tokenizer, adds_bos = builders[vocabulary.model](vocabulary)
    _register_added_tokens(tokenizer, vocabulary, Keys(metadata, "general.").get("name", str, ""))
    # Early Gemma 4 files set add_bos_token to false by mistake, and llama.cpp overrides that.
    adds = {"bos": keys.get("add_bos_token", bool, adds_bos) or vocabulary.model == "gemma4"}
    adds["eos"] = keys.get("add_eos_token", bool, False)
    keys.skip(*_WITHOUT_EFFECT, *filter(_OTHER_ROLES.fullmatch, keys.unread))
    keys.refuse_unread()

    texts = {role: _special_token(tokenizer, vocabulary, role) for role in _NAMED_ROLES}
    added = [role for role in adds if adds[role]]
    tokenizer.post_processor = _post_processor(vocabulary, added)
    return StoredTokenizer(tokenizer, texts, added, _chat_templates(metadata))


def _check_tokens(vocabulary: Vocabulary) -> None:
    if not vocabulary.tokens:
        raise ValueError("it lacks tokenizer.ggml.tokens")
    for id, text in enumerate(vocabulary.tokens):
        if vocabulary.ids[text] != id:
            raise ValueError(f"its tokens {id} and {vocabulary.ids[text]} are both {text!r}")
    if re.search("[\udc80-\udcff]", "".join(vocabulary.tokens)):
        raise ValueError("tokenizer.ggml.tokens is not all UTF-8")


def _sentencepiece(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it adds a beginning-of-sequence token by default."""
    unknown = vocabulary.tokens[vocabulary.roles["unknown"]]
    merges = _merges_by_score(vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True))
    escape: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decode = _unescaping()

    if vocabulary.keys.get("add_space_prefix", bool, True):  # also after each added token
        escape.append(normalizers.Prepend(SPACE))
        decode.append(decoders.Strip(" ", left=1))
    vocabulary.keys.skip("metaspace.prepend_scheme")
    tokenizer.normalizer = normalizers.Sequence(escape)
    tokenizer.decoder = decoders.Sequence(decode)
    return tokenizer, True


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """BPE merges that follow llama.cpp, which joins the best-scoring pair, leftmost on a tie."""
    keys, tokens, ids = vocabulary.keys, vocabulary.tokens, vocabulary.ids
    scores = keys.array("scores", float, [0.0] * len(tokens))
    if len(scores) < len(tokens):
        raise keys.refusal("scores", f"there are {len(tokens)} tokens")
    merges = [
        (text[:middle], text[middle:])
        for text in tokens
        for middle in range(1, len(text))
        if text[:middle] in ids and text[middle:] in ids
    ]
    if len(merges) > 1 and len(set(scores)) == 1:
        warnings.warn(
            "this GGUF vocabulary has lost its scores, so llama.cpp splits text unlike the "
            "model's own tokenizer; opdeck follows the order of the tokens, as that tokenizer does",
            stacklevel=1,
        )
        # SentencePiece joins runs of spaces last.
        return sorted(merges, key=lambda pair: not "".join(pair).strip(SPACE))
    # Among equals, the pair with the longer left part is the one that has grown from the left.
    return sorted(merges, key=lambda pair: (-scores[ids["".join(pair)]], -len(pair[0])))


def _byte_level(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    keys, ids = vocabulary.keys, vocabulary.ids
    if not (name := keys.get("pre", str, "")):
        warnings.warn(
            "this GGUF file does not name its pre-tokenizer, so opdeck takes llama.cpp's default, "
            "which may not be the model's: convert the model again",
            stacklevel=1,
        )
    if (pre := PRE_TOKENIZERS.get(name or "default")) is None:
        raise keys.refusal("pre", "opdeck does not know that pre-tokenizer")
    keys.only("metaspace.prepend_scheme", "never")
    merges = _listed_merges(vocabulary)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.takes_whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])

    # An added token is plain text, but one such as "ü" would be decoded as if it spelled a byte.
    alphabet, respellings = set(spelling.alphabet()), []
    for _, text in _added_tokens(vocabulary):
        if not text.isascii() and alphabet.issuperset(text):
            spelled = spelling.pre_tokenize_str(text)[0][0]
            respellings.append(decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), spelled))
    tokenizer.decoder = decoders.Sequence([*respellings, decoders.ByteLevel()])
    return tokenizer, pre.adds_bos


def _gemma4(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    """SentencePiece's spelling with listed merges, which never reach past a line's end."""
    ids = vocabulary.ids
    vocabulary.keys.only("add_space_prefix", False)
    vocabulary.keys.only("metaspace.prepend_scheme", "never")
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(vocabulary), byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    tokenizer.decoder = decoders.Sequence(_unescaping())
    return tokenizer, True


def _unescaping() -> list[decoders.Decoder]:
    return [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    merges, ids = [], vocabulary.ids
    for merge in dict.fromkeys(vocabulary.keys.array("merges", str)):  # duplicates are dropped
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise ValueError(f"tokenizer.ggml.merges has {merge!r}, which is not among its tokens")
        merges.append((left, right))
    return merges


def _added_tokens(vocabulary: Vocabulary) -> list[tuple[int, str]]:
    """The type and text of each added token."""
    pairs = zip(vocabulary.types, vocabulary.tokens, strict=True)
    return [(kind, text) for kind, text in pairs if kind in ADDED_TYPES]


def _register_added_tokens(tokenizer: Tokenizer, vocabulary: Vocabulary, model_name: str) -> None:
    # Phi-3's added tokens strip the white space after them. llama.cpp goes by the model's name.
    # It strips only ASCII's white space, whereas this follows the model's own tokenizer.
    is_phi3 = re.search("phi-?3", model_name.lower()) is not None
    tokens = [
        AddedToken(
            text,
            rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
            normalized=False,
            special=kind != USER_DEFINED,
        )
        for kind, text in _added_tokens(vocabulary)
    ]
    tokenizer.add_tokens(tokens)


def _special_token(tokenizer: Tokenizer, vocabulary: Vocabulary, role: str) -> str | None:
    """The text of the special token for that role, or None if the token is an ordinary word.

    transformers matches special tokens anywhere in a text, which would change how that word is
    split.
    """
    if (id := vocabulary.roles.get(role)) is None:
        return None
    text = vocabulary.tokens[id]
    is_added = vocabulary.types[id] in ADDED_TYPES
    is_marker = role in ("bos", "eos") and len(tokenizer.encode(text).ids) > 2
    return text if is_added or is_marker else None


def _post_processor(vocabulary: Vocabulary, roles: list[str]) -> processors.TemplateProcessing:
    tokens = []
    for role in roles:
        if (id := vocabulary.roles.get(role)) is None:
            raise ValueError(f"it lacks tokenizer.ggml.{role}_token_id")
        tokens.append({"id": role, "ids": [id], "tokens": [vocabulary.tokens[id]]})
    first = [piece for piece in ("bos", "$A", "eos") if piece in ("$A", *roles)]
    second = [f"{piece.replace('$A', '$B')}:1" for piece in first]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=tokens)


def _chat_templates(metadata: Mapping[str, Value]) -> str | dict[str, str] | None:
    default = Keys(metadata, "tokenizer.").get("chat_template", str, "")
    named = Keys(metadata, "tokenizer.chat_template.")
    templates = {name: named.get(name, str) for name in sorted(named.unread)}
    for name in templates:
        if not re.fullmatch(r"[\w-]+", name):  # it becomes a file's name
            raise named.refusal(name, "a template's name has only letters, digits, _ and -")
    if not templates:
        return default or None
    return templates | {"default": default} if default else templates
