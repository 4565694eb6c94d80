"""Constrained decoding with llguidance: holds a reply to a JSON schema or a Lark grammar.

A JSON Schema keyword that cannot be enforced is refused, and so is a `$ref` to anything outside the
schema. Keywords that the standard does not define are annotations, as for any validator. Properties
are generated in the schema's order, and a run of white space ends after 40 characters. A request's
schemas may have 200,000 characters together; `schemas.py` has the limits on each one.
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
# Forcing would tokenize the grammar's literals, which can change them: ▁ becomes a space.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_MAX_GRAMMAR_LENGTH = 200_000  # characters
_MAX_TRIGGER_LENGTH = 256  # bytes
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
        """The rule for a JSON schema, in llguidance's Lark syntax."""
        if not isinstance(schema, dict):
            raise ValueError("a JSON schema must be an object")
        if "x-guidance" in schema:  # it could turn off the checks and the limits
            raise ValueError("the schema's keyword x-guidance is not supported")
        check_text(schema, "the schema")
        check_cost(schema)
        return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_pattern": WHITESPACE}})

    def text_rule(self, text: str) -> str:
        """The rule for a literal text, in which control tokens match by their ids."""
        rules = []
        for index, piece in enumerate(self._vocabulary.control_pattern.split(text)):
            if index % 2:
                rules.append(f"<[{self._vocabulary.controls[piece]}]>")
            elif piece:
                rules.append(json.dumps(piece, ensure_ascii=False))
        return " ".join(rules)

    def lark(self, grammar: str, trigger: re.Pattern[bytes] | None = None) -> Constraint:
        """Compiles a grammar. With a `trigger`, it applies only once the reply has matched that."""
        if len(grammar) > _MAX_GRAMMAR_LENGTH:
            raise ValueError(f"the schemas are longer than {_MAX_GRAMMAR_LENGTH} characters")
        tables = self._load_tables()
        matcher = LLMatcher(tables, _OPTIONS + grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # detects an unsatisfiable grammar
        _check(matcher)

        def start() -> Processor:
            with self._lock:
                own = matcher.deep_copy()
            if trigger is None:
                return _GrammarProcessor(own)
            return _LazyGrammarProcessor(own, trigger, tables, self._vocabulary)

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


class _GrammarProcessor:
    """A logits processor that masks every token that the grammar does not allow next."""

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


class _LazyGrammarProcessor(_GrammarProcessor):
    """Masks nothing until the generated text matches `trigger`."""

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
                # The last token may extend past the trigger. If the grammar rejects that text, the
                # model has only mentioned the trigger, and is not starting a call.
                ahead = self._tables.tokenize_bytes(bytes(self._text[match.end() :]))
                if not ahead or self._matcher.validate_tokens(ahead) == len(ahead):
                    self._is_waiting = not self._matcher.consume_tokens(ahead)
                self._searched = match.start() + 1
            self._searched = max(self._searched, len(self._text) - _MAX_TRIGGER_LENGTH)
        return scores.clone() if self._is_waiting else super().__call__(ids, scores)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # Strip llguidance's line numbers, listing and advice, which concern our grammar.
        ours = r"^at \S+ |\n +\d+ \|.*| Enable '.*|; either increase .*"
        reason = re.sub(ours, "", matcher.get_error(), flags=re.DOTALL)
        raise ValueError(f"the schema cannot be enforced: {reason[:300]}")
