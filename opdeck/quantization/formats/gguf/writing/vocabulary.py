"""Converts a `tokenizers.Tokenizer` to a GGUF file's keys.

A file holds no rules for splitting a text, only the name of one of llama.cpp's pre-tokenizers. So
each likely candidate is read back, and the first that gives the tokenizer's own ids is used.
"""

import json
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, pre_tokenizers

from opdeck.quantization.formats.gguf.header import Value
from opdeck.quantization.formats.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from opdeck.quantization.formats.gguf.tokenizer import read_tokenizer
from opdeck.quantization.formats.gguf.vocabulary import (
    ADDED_TYPES,
    BYTE,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
)

from . import probes

Metadata = dict[str, Value]

_BYTE_TOKENS = {f"<0x{byte:02X}>" for byte in range(256)}
# Of the names for one rule, these are the best known, and old builds of llama.cpp have them.
_USUAL_NAMES = ("llama-bpe", "qwen2", "smollm", "gpt-2")
_MAX_RULES_TRIED = 3
# llama.cpp changes how some tokens match if it finds one of these in a model's name.
_SPECIAL_CASED_NAMES = re.compile("phi-?3|modern-bert", re.IGNORECASE)
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # it then fails without them


class TokenizerFacts(NamedTuple):
    tokenizer: Tokenizer
    size: int  # the rows of the model's embedding
    roles: Mapping[str, int]  # the ids of "bos", "eos", "unknown" and "padding", where it has them
    stop_ids: Sequence[int]
    chat_templates: Mapping[str, str]  # by name; the usual one is "default"
    model_name: str
    is_gemma4: bool = False  # llama.cpp has a kind of tokenizer for that model


def vocabulary_keys(facts: TokenizerFacts) -> Metadata:
    """Raises `ValueError` if no GGUF vocabulary gives that tokenizer's ids."""
    original = Tokenizer.from_str(description := facts.tokenizer.to_str())
    original.no_padding()
    original.no_truncation()
    model = json.loads(description)["model"]
    if model["type"] != "BPE":
        raise ValueError(f"its tokenizer is {model['type']}, and opdeck writes only BPE")
    is_sentencepiece = bool(model.get("byte_fallback")) and model["vocab"].keys() >= _BYTE_TOKENS
    tokens, types = _tokens(original, facts, model["vocab"] if is_sentencepiece else {})
    common = {"tokens": tokens, "token_type": types, **_roles(original, facts)}
    merges = [(left, right) for left, right in model["merges"]]
    if is_sentencepiece and facts.is_gemma4:
        listed: Metadata = {"model": "gemma4", "merges": _joined(merges), "add_space_prefix": False}
        kinds: Iterable[Metadata] = chain([listed], _sentencepiece(original, tokens, merges))
    elif is_sentencepiece:
        kinds = _sentencepiece(original, tokens, merges)
    else:
        kinds = _byte_level(original, merges, bool(model.get("ignore_merges")))
    candidates = (
        {f"tokenizer.ggml.{key}": value for key, value in (common | kind).items()} | name
        for kind in kinds
        for name in _names(original, facts.model_name)
    )
    pairs = zip(tokens, types, strict=True)
    added = [text for text, kind in pairs if kind in ADDED_TYPES]
    keys = _first_matching(candidates, original, added)
    return keys | _stops(keys, facts.stop_ids) | _chat_templates(facts.chat_templates)


def _tokens(
    original: Tokenizer, facts: TokenizerFacts, pieces: Mapping[str, int]
) -> tuple[list[str], list[int]]:
    """The text and type of a token for each row of the embedding, as llama.cpp requires.

    `pieces` is the SentencePiece vocabulary, and is empty for any other kind of tokenizer.
    """
    tokens, types = [f"[PAD{id}]" for id in range(facts.size)], [UNUSED] * facts.size
    added = original.get_added_tokens_decoder()
    for text, id in original.get_vocab().items():
        if id >= facts.size:
            continue
        if id not in added:
            kind = BYTE if text in pieces and text in _BYTE_TOKENS else NORMAL
        elif added[id].special:
            kind = UNKNOWN if id == facts.roles.get("unknown") and pieces else CONTROL
        else:  # a user-defined token is printed as it is spelled, and Gemma's have spaces in them
            kind = NORMAL if text in pieces and SPACE in text else USER_DEFINED
        tokens[id], types[id] = text, kind
    return tokens, types


def _roles(original: Tokenizer, facts: TokenizerFacts) -> Metadata:
    roles = dict(facts.roles)
    encoding = original.encode("a")
    is_added = encoding.special_tokens_mask
    adds = {"bos": bool(is_added and is_added[0]), "eos": bool(is_added and is_added[-1])}
    if adds["bos"]:
        roles["bos"] = encoding.ids[0]
    if "eos" not in roles:
        if not facts.stop_ids:
            raise ValueError("neither it nor its tokenizer has an end-of-sequence token")
        roles["eos"] = facts.stop_ids[0]
    roles.setdefault("bos", roles["eos"])  # or llama.cpp would take an ordinary token for it
    keys: Metadata = {f"{role}_token_id": id for role, id in roles.items()}
    return keys | {f"add_{role}_token": value for role, value in adds.items()}


def _sentencepiece(
    original: Tokenizer, tokens: list[str], merges: list[tuple[str, str]]
) -> Iterator[Metadata]:
    """llama.cpp has a score for each token, where `tokenizers` has a rank for each pair."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        first.setdefault(left + right, rank)
        last[left + right] = rank
    # Where the pairs of several tokens are interleaved, those tokens had the same score.
    tied, start, end = {}, 0, -1
    for text, rank in first.items():
        if rank > end:
            start = rank
        end = max(end, last[text])
        tied[text] = start
    spelled = original.encode("a", add_special_tokens=False).tokens
    has_prefix = "".join(spelled).startswith((SPACE, "<0xE2>"))
    for ranks in (first, tied) if tied != first else (first,):
        scores = [-1.0 - ranks.get(text, len(merges)) for text in tokens]
        yield {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_prefix}


def _byte_level(
    original: Tokenizer, merges: list[tuple[str, str]], takes_whole_words: bool
) -> Iterator[Metadata]:
    """Candidates with the pre-tokenizers that split the probe texts most like the tokenizer's."""
    if original.pre_tokenizer is None or any(" " in left + right for left, right in merges):
        raise ValueError("its tokenizer is neither byte-level BPE nor SentencePiece with bytes")
    own = _words(original.pre_tokenizer)

    def distance(rule: PreTokenizer) -> tuple[int, bool]:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
        words = _words(pre_tokenizers.Sequence(splits))
        return len(words ^ own), rule.takes_whole_words != takes_whole_words

    names: dict[PreTokenizer, str] = {}
    for name in (*_USUAL_NAMES, *PRE_TOKENIZERS):
        names.setdefault(PRE_TOKENIZERS[name], name)
    for rule in sorted(names, key=distance)[:_MAX_RULES_TRIED]:
        yield {"model": "gpt2", "pre": names[rule], "merges": _joined(merges)}


def _joined(merges: list[tuple[str, str]]) -> list[str]:
    return [f"{left} {right}" for left, right in merges]


def _words(splitter: pre_tokenizers.PreTokenizer) -> set[tuple[int, int]]:
    return {span for _, span in splitter.pre_tokenize_str("".join(probes.TEXTS))}


def _names(original: Tokenizer, name: str) -> Iterator[Metadata]:
    """Candidates for `general.name`. Added tokens strip white space only if it names Phi-3."""
    strips = any(token.rstrip for token in original.get_added_tokens_decoder().values())
    if strips and None not in map(original.token_to_id, _PHI3_TOKENS):
        is_named = re.search("phi-?3", name, re.IGNORECASE)
        yield {"general.name": name if is_named else f"{name} (Phi-3)".lstrip()}
    yield {"general.name": name} if name and not _SPECIAL_CASED_NAMES.search(name) else {}


def _first_matching(
    candidates: Iterator[Metadata], original: Tokenizer, added_tokens: list[str]
) -> Metadata:
    """The first candidate that gives the original's ids on the probe texts."""
    required = [*probes.TEXTS, *probes.of_vocabulary(original), *added_tokens]
    # llama.cpp cannot match some common tokenizers on these, so a difference only warns.
    optional = [*probes.of_spacing(added_tokens), probes.DECOMPOSED]
    if original.normalizer is not None:
        is_composing = original.normalizer.normalize_str("e\u0301").endswith("é")
        required = [*map(_composed, required)] if is_composing else required
    faults = []
    for keys in candidates:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the reader's warnings do not concern the writer
            written = read_tokenizer(keys).tokenizer
        if fault := _difference(original, written, required):
            faults.append(fault)
            continue
        if fault := _difference(original, written, optional):
            warnings.warn(
                "GGUF cannot hold this tokenizer's rules for spaces before a text or beside added "
                f"tokens, or for combining accents: {fault}",
                stacklevel=1,
            )
        return keys
    raise ValueError(f"none of llama.cpp's tokenizers is like its own: {faults[0]}")


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _difference(original: Tokenizer, written: Tokenizer, texts: list[str]) -> str | None:
    for text in texts:
        own, other = original.encode(text), written.encode(text)
        if own.ids != other.ids:
            pairs = enumerate(zip(own.ids, other.ids, strict=False))
            at = next((at for at, (a, b) in pairs if a != b), min(len(own), len(other)))
            near = slice(max(at - 1, 0), at + 3)
            return f"where it gives {own.tokens[near]}, llama.cpp would give {other.tokens[near]}"
    return None


def _stops(keys: Metadata, stop_ids: Sequence[int]) -> Metadata:
    """Keys for the stop tokens that llama.cpp does not know by their text. It has room for two."""
    known = Vocabulary(keys).stop_ids
    others = [id for id in dict.fromkeys(stop_ids) if id not in known]
    named = zip(("eot", "eom"), others, strict=False)
    added: Metadata = {f"tokenizer.ggml.{role}_token_id": id for role, id in named}
    if others and (lost := set(others) - set(Vocabulary(keys | added).stop_ids)):
        raise ValueError(
            f"llama.cpp cannot stop at the tokens {sorted(lost)} too: take them out of "
            "generation_config.eos_token_id"
        )
    return added


def _chat_templates(templates: Mapping[str, str]) -> Metadata:
    keys: Metadata = {}
    for name, template in templates.items():
        if not re.fullmatch(r"[\w-]+", name):
            raise ValueError(f"its chat template {name!r} needs a name of letters, digits, _ and -")
        keys["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = template
    if others := [name for name in templates if name != "default"]:
        keys["tokenizer.chat_templates"] = others
    return keys
