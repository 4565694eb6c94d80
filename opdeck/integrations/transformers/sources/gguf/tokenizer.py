"""A GGUF file's tokenizer as one of transformers'."""

import re
from typing import TYPE_CHECKING

from opdeck.integrations.transformers.release import recent_transformers
from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.tokenizer import read_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# transformers' name for the token of each role.
TOKEN_NAMES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}


def load_tokenizer(file: GgufFile) -> "PreTrainedTokenizerBase":
    with file.naming_errors():
        stored = read_tokenizer(file.metadata)
    options: dict[str, object] = {name: stored.texts[role] for role, name in TOKEN_NAMES.items()}
    # Given these flags, transformers rewrites the template, in a syntax that not every text fits.
    if all(re.fullmatch(r"[^\s:$]+", stored.texts[role] or "") for role in stored.added):
        options |= {f"add_{role}_token": role in stored.added for role in ("bos", "eos")}
    context = file.metadata.get(f"{file.metadata.get('general.architecture')}.context_length")
    if isinstance(context, int) and context > 0:
        options["model_max_length"] = context  # without it, truncation=True would cut nothing
    kind = recent_transformers().PreTrainedTokenizerFast
    if any(each.has_fixed_tokenizer for each in file.named_architectures):
        from opdeck.integrations.transformers.unnamed_tokenizer import UnnamedTokenizer

        kind = UnnamedTokenizer
    return kind(
        tokenizer_object=stored.tokenizer,
        chat_template=stored.chat_template,
        clean_up_tokenization_spaces=False,
        padding_side="left",  # for generation
        **options,
    )
