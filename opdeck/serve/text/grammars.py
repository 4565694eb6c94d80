"""Holds a reply to a JSON schema or another grammar, with llguidance.

A keyword of JSON Schema that cannot be enforced is refused, and so is a `$ref` to anything outside
the schema. Words that the standard does not know are annotations, as for any validator. Properties
come in the schema's order. A request's schemas may have 200,000 characters, and each of them 1,000
property names and about 100 definitions. A run of white space ends after 40 characters.
"""

import json
import re
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from opdeck.inject.decode.sampling import Processor

from .messages import Json, check_text
from .schemas import check_cost
from .vocabulary import FastVocabulary, Vocabulary, vocabulary_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Constraint = Callable[[], Processor]  # makes the processor of one sequence

WHITESPACE = r"[ \n\t]{1,40}"
# Otherwise fixed text must be split as the tokenizer splits it, which may change it: ▁ to a space.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_LONGEST_GRAMMAR = 200_000  # characters
_LONGEST_TRIGGER = 256  # bytes
# The library's own limits bound the grammar that a schema grows into, and each mask's work.
_LIMITS = LLParserLimits(max_grammar_size=60_000, verbose_errors=False)


class Grammars:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", vocabulary_size: int, end_ids: Iterable[int]
    ) -> None:
        self._vocabulary = vocabulary_of(tokenizer)
        self._size, self.end_ids = vocabulary_size, list(end_ids)
        self._tables: LLTokenizer | None = None
        self._lock = threading.Lock()

    def json_object(self) -> Constraint:
        return self.json_schema({"type": "object"})

    def json_schema(self, schema: Json) -> Constraint:
        return self.lark(f"start: {self.schema_rule(schema)}")

    def schema_rule(self, schema: Json) -> str:
        """A schema, in the Lark syntax of llguidance."""
        if not isinstance(schema, dict):
            raise ValueError("a JSON schema must be an object")
        if "x-guidance" in schema:  # it could turn off the checks and the limits
            raise ValueError("the schema's keyword x-guidance is not supported")
        check_text(schema, "the schema")
        check_cost(schema)
        return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": WHITESPACE}})

    def text_rule(self, text: str) -> str:
        """A fixed text in that syntax, with its control tokens as tokens."""
        rules = []
        for index, piece in enumerate(self._vocabulary.control_pattern.split(text)):
            if index % 2:
                rules.append(f"<[{self._vocabulary.controls[piece]}]>")
            elif piece:
                rules.append(json.dumps(piece, ensure_ascii=False))
        return " ".join(rules)

    def lark(self, grammar: str, trigger: re.Pattern[bytes] | None = None) -> Constraint:
        """With a `trigger`, a reply is free until it has written that, and the grammar follows."""
        if len(grammar) > _LONGEST_GRAMMAR:
            raise ValueError(f"the schemas are longer than {_LONGEST_GRAMMAR} characters")
        tables = self._load_tables()
        matcher = LLMatcher(tables, _OPTIONS + grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # it finds a grammar that nothing fits
        _check(matcher)

        def start() -> Processor:
            with self._lock:
                own = matcher.deep_copy()
            if trigger is None:
                return _Guide(own)
            return _WaitingGuide(own, trigger, tables, self._vocabulary)

        return start

    def _load_tables(self) -> LLTokenizer:
        with self._lock:
            if self._tables is None:
                if not self.end_ids:
                    raise ValueError("this model has no end token, which a schema needs")
                if not isinstance(self._vocabulary, FastVocabulary):
                    raise ValueError("a schema needs a tokenizer of the tokenizers library")
                sealed = self._vocabulary.sealed
                size = max(self._size, max(sealed.get_vocab().values()) + 1)
                try:
                    self._tables = LLTokenizer(sealed.to_str(), size, self.end_ids)
                except ValueError as error:
                    message = "this model's tokenizer cannot write every byte, which a schema needs"
                    raise ValueError(message) from error
            return self._tables


class _Guide:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._seen: int | None = None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        for token in self._new_tokens(ids):
            if not self._matcher.consume_token(token):
                raise ValueError("the schema cannot be enforced: no token that fits was left")
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        allowed = np.unpackbits(bits, count=scores.shape[-1], bitorder="little").view(np.bool_)
        return torch.where(torch.from_numpy(allowed).to(scores.device), scores, -torch.inf)

    def _new_tokens(self, ids: Tensor) -> list[int]:
        seen, self._seen = self._seen, ids.shape[1]
        return [] if seen is None else ids[0, seen:].tolist()


class _WaitingGuide(_Guide):
    def __init__(
        self,
        matcher: LLMatcher,
        trigger: re.Pattern[bytes],
        tables: LLTokenizer,
        vocabulary: Vocabulary,
    ) -> None:
        super().__init__(matcher)
        self._trigger, self._tables, self._vocabulary = trigger, tables, vocabulary
        self._text = bytearray()
        self._searched = 0
        self._is_waiting = True

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._is_waiting:
            self._text += b"".join(map(self._vocabulary.token_bytes, self._new_tokens(ids)))
            if match := self._trigger.search(self._text, self._searched):
                # The last token may reach into the grammar's part. If that does not fit, the
                # trigger was only mentioned.
                ahead = self._tables.tokenize_bytes(bytes(self._text[match.end() :]))
                if not ahead or self._matcher.validate_tokens(ahead) == len(ahead):
                    self._is_waiting = not self._matcher.consume_tokens(ahead)
                self._searched = match.start() + 1
            self._searched = max(self._searched, len(self._text) - _LONGEST_TRIGGER)
        return scores.clone() if self._is_waiting else super().__call__(ids, scores)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # A line number, a listing and the library's options are not those of the client's schema.
        ours = r"^at \S+ |\n +\d+ \|.*| Enable '.*|; either increase .*"
        reason = re.sub(ours, "", matcher.get_error(), flags=re.DOTALL)
        raise ValueError(f"the schema cannot be enforced: {reason[:300]}")
