"""Finds a model's tokenizer, and gives it and the generation settings as a GGUF file's keys."""

import os
from pathlib import PurePath
from typing import TYPE_CHECKING, TypeAlias

from opdeck._utils.imports import require
from opdeck.integrations.transformers.sources.source import Source
from opdeck.quantization.formats.gguf.header import Value
from opdeck.quantization.formats.gguf.sampling import sampling_keys

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

# A tokenizer, where to find one, or None for where the model came from.
TokenizerSource: TypeAlias = "PreTrainedTokenizerBase | str | os.PathLike[str] | None"


def find_tokenizer(model: "PreTrainedModel", given: TokenizerSource) -> "PreTrainedTokenizerBase":
    if isinstance(given, str | os.PathLike):
        return Source(given).load_tokenizer()
    if given is not None:
        return given
    if not model.name_or_path:
        raise ValueError("it was not loaded from a place that has a tokenizer: pass tokenizer=")
    source = Source(model.name_or_path)
    try:
        tokenizer, rows = source.load_tokenizer(), source.read_config().get_text_config().vocab_size
    except (OSError, ValueError) as error:
        raise ValueError(
            f"found no tokenizer in {source.name}, where it came from ({error}): pass tokenizer="
        ) from error
    if rows != model.config.get_text_config().vocab_size:
        raise ValueError(
            f"its embedding was resized, so the tokenizer in {source.name} may lack its new "
            "tokens: pass tokenizer="
        )
    return tokenizer


def tokenizer_keys(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
) -> dict[str, Value]:
    require("tokenizers", "gguf")
    from opdeck.integrations.transformers.sources.gguf.tokenizer import TOKEN_NAMES
    from opdeck.quantization.formats.gguf.writing.vocabulary import TokenizerFacts, vocabulary_keys

    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError(
            f"its tokenizer is a {type(tokenizer).__name__}, and not one of transformers' that "
            "are backed by the tokenizers library"
        )
    config = model.config.get_text_config()
    generation, rows = model.generation_config, config.vocab_size
    _check_size(tokenizer, rows)
    ids = {role: getattr(tokenizer, f"{name}_id") for role, name in TOKEN_NAMES.items()}
    ids["bos"] = config.bos_token_id if ids["bos"] is None else ids["bos"]
    stops = generation.eos_token_id if generation.eos_token_id is not None else []
    templates = tokenizer.chat_template or {}
    facts = TokenizerFacts(
        tokenizer=backend,
        size=rows,
        roles={role: id for role, id in ids.items() if id is not None and 0 <= id < rows},
        stop_ids=[id for id in ([stops] if isinstance(stops, int) else stops) if 0 <= id < rows],
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        model_name=PurePath(model.name_or_path).name.removesuffix(".gguf"),
        is_gemma4=config.model_type == "gemma4_text",
    )
    keys = vocabulary_keys(facts) | _generation_keys(generation)
    if not tokenizer.clean_up_tokenization_spaces:
        # For some vocabularies, such as Llama 3's, llama.cpp would decode "a , b" as "a, b".
        keys["tokenizer.ggml.clean_spaces"] = False
    return keys


def _check_size(tokenizer: "PreTrainedTokenizerBase", rows: int) -> None:
    """Raises if a token has no embedding, except for image and audio placeholders.

    A text model may share its tokenizer with a multimodal one, as the smallest Gemma 3 does.
    """
    placeholders = [getattr(tokenizer, f"{kind}_token", None) for kind in ("image", "audio")]
    vocabulary = tokenizer.get_vocab()
    if beyond := [t for t, id in vocabulary.items() if id >= rows and t not in placeholders]:
        first = min(beyond, key=vocabulary.__getitem__)
        raise ValueError(
            f"its tokenizer has {len(vocabulary)} tokens, and it embeds only {rows}, so not "
            f"{first!r}: pass its own tokenizer, or call resize_token_embeddings"
        )


def _generation_keys(generation: "GenerationConfig") -> dict[str, Value]:
    keys: dict[str, Value] = {}
    if generation.suppress_tokens:
        keys["tokenizer.ggml.suppress_tokens"] = list(generation.suppress_tokens)
    return keys | sampling_keys(vars(generation))
