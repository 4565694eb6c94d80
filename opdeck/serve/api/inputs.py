"""Checks of a client's texts and token ids that completions and embeddings share."""

from collections.abc import Sequence

from opdeck.inject.batching.requests import ContextError
from opdeck.serve.text import Prompts

_CHARACTERS_PER_TOKEN = 16  # four times the usual, so a text that fits is tokenized only once
_SPARE_TOKENS = 128  # a word that is cut off may have more tokens than the whole one


def refuse_if_far_too_long(prompts: Prompts, text: str, context: int) -> None:
    """Tokenizes growing prefixes of `text`, so that the context bounds the cost of a huge one."""
    limit = 2 * context + _SPARE_TOKENS
    length = limit * _CHARACTERS_PER_TOKEN // 2
    while length < len(text):
        if len(prompts.completion(text[:length])) > limit:
            raise ContextError(
                f"a text of {len(text)} characters has more tokens than the context of {context}"
            )
        length *= 4


def check_tokens(ids: Sequence[int], vocabulary: int) -> None:
    if min(ids) < 0 or max(ids) >= vocabulary:
        raise ValueError(f"token ids must be from 0 to {vocabulary - 1}")
