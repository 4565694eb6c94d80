"""Holds a reply to a JSON schema or another grammar, with llguidance.

A keyword of JSON Schema that cannot be enforced is refused, and so is a `$ref` to anything outside
the schema. Words that the standard does not know are annotations, as for any validator. Properties
come in the schema's order.
"""

import json
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from opdeck.inject.decode.sampling import Processor

from .messages import Json, check_text
from .vocabulary import vocabulary_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Constraint = Callable[[], Processor]  # makes the processor of one sequence

WHITESPACE = r"[ \n\t]{1,40}"
_LONGEST_GRAMMAR = 200_000  # characters
# The library's own limits hold a compilation, and each mask, to some tens of milliseconds.
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", vocabulary_size: int, end_ids: Iterable[int]
    ) -> None:
        self._vocabulary = vocabulary_of(tokenizer)
        self._size, self._end_ids = vocabulary_size, list(end_ids)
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

    def lark(self, grammar: str) -> Constraint:
        if len(grammar) > _LONGEST_GRAMMAR:
            raise ValueError(f"the schemas are longer than {_LONGEST_GRAMMAR} characters")
        matcher = LLMatcher(self._load_tables(), grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # it finds a grammar that nothing fits
        if matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {_reason(matcher)}")

        def start() -> Processor:
            with self._lock:
                return _Guide(matcher.deep_copy())

        return start

    def _load_tables(self) -> LLTokenizer:
        with self._lock:
            if self._tables is None:
                if not self._end_ids:
                    raise ValueError("this model has no end token, which a schema needs")
                sealed = self._vocabulary.sealed
                size = max(self._size, max(sealed.get_vocab().values()) + 1)
                try:
                    self._tables = LLTokenizer(sealed.to_str(), size, self._end_ids)
                except ValueError as error:
                    message = "this model's tokenizer cannot write every byte, which a schema needs"
                    raise ValueError(message) from error
            return self._tables


class _Guide:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._seen: int | None = None

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self._seen is not None:
            self._matcher.consume_tokens(ids[0, self._seen :].tolist())
        self._seen = ids.shape[1]
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {_reason(self._matcher)}")
        allowed = np.unpackbits(bits, count=scores.shape[-1], bitorder="little").view(np.bool_)
        return torch.where(torch.from_numpy(allowed).to(scores.device), scores, -torch.inf)


def _reason(matcher: LLMatcher) -> str:
    return matcher.get_error()[:300]
