"""A vocabulary for models with random weights, which may write any of its tokens.

It is byte-level BPE: ChatML's two marks, ASCII, and then every short word after a space. No token
is a part of a character, so a server streams each one at once.
"""

from __future__ import annotations

import itertools
import string
from typing import TYPE_CHECKING

from opdeck._utils.imports import require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARKS = ("<|im_start|>", "<|im_end|>")  # the first tokens, which begin and end a sequence too
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_SPACE, _NEWLINE = "Ġ", "Ċ"  # as byte-level BPE spells them


def tokens_and_merges(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    first = [*MARKS, _SPACE, _NEWLINE, *map(chr, range(ord("!"), ord("~") + 1))]
    every_word = (
        _SPACE + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    words = list(itertools.islice(every_word, size - len(first)))
    return first + words, [(word[:-1], word[-1]) for word in words]


def made_up_tokenizer(size: int) -> PreTrainedTokenizerBase:
    library, (tokens, merges) = require("tokenizers", "transformers"), tokens_and_merges(size)
    backend = library.Tokenizer(library.models.BPE({t: id for id, t in enumerate(tokens)}, merges))
    backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = library.decoders.ByteLevel()
    return require("transformers", "transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=MARKS[0],
        eos_token=MARKS[1],
        chat_template=CHAT_TEMPLATE,
    )
