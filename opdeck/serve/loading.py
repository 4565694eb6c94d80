"""Loads a model for text generation or for embedding, on the calling thread."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opdeck._utils.imports import require
from opdeck.accelerator import get_accelerator
from opdeck.accelerator.errors import describe
from opdeck.integrations.peft.loading import with_independent_adapters
from opdeck.integrations.sentence_transformers.recipe import Recipe, read_recipe
from opdeck.integrations.transformers.batching import open_batcher
from opdeck.integrations.transformers.folders.finding import find_file
from opdeck.integrations.transformers.folders.generation_settings import CACHE_DTYPE
from opdeck.integrations.transformers.pretrained import empty_model_of, load_source
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.integrations.transformers.sources.source import Source
from opdeck.parallel.parallelize import ParallelConfig

from .embedder import Embedder
from .options import COMPLETION_QUEUE, EMBEDDING_QUEUE, Options
from .text import Grammars, Prompts, Tools
from .text.vocabulary import vocabulary_of

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

    from opdeck.inject.batching.batcher import Batcher

_EMBEDDING_BATCH = 32
_EMBEDDING_CONTEXT = 8192  # of an encoder that states no limit


@dataclass(frozen=True)
class Language:
    """A tokenizer and everything derived from it. An adapter may bring its own."""

    tokenizer: PreTrainedTokenizerBase
    prompts: Prompts
    grammars: Grammars
    tools: Tools
    end_tokens: list[int]
    stop_strings: list[str]  # those of the model's generation_config
    stop_token_ids: frozenset[int]  # the special tokens in them, which must be decoded to match


@dataclass(frozen=True)
class Variant:
    """The base model, or the model with one of its adapters."""

    adapter: str | None  # as the batcher names it
    language: Language


@dataclass(frozen=True)
class Served:
    """What the routes and the startup message need to know of either kind of model."""

    names: list[str]
    path: str  # how its steps run, in words
    context: int
    max_batch: int
    max_queue: int
    vocabulary: int


@dataclass(frozen=True)
class Generator(Served):
    engine: Batcher
    variants: dict[str, Variant]
    defaults: GenerationConfig
    is_encoder_decoder: bool


@dataclass(frozen=True)
class Encoder(Served):
    engine: Embedder
    prompts: Prompts
    recipe: Recipe
    dimensions: int


def open_model(options: Options) -> Generator | Encoder:
    """Checks the config and the options before it reads any weights."""
    source = Source(options.source)
    config = source.read_config()
    recipe = None if source.self_contained_file else read_recipe(source.home)
    if recipe is None and _generates_from_text(config):
        return _open_generator(source, options)
    if recipe is None and not _is_text_encoder(config):
        kind = ", ".join(config.architectures or [config.model_type])
        raise ValueError(f"{source.name} is a {kind}, which neither generates from text nor embeds")
    return _open_encoder(source, recipe or Recipe(), options)


def _generates_from_text(config: PreTrainedConfig) -> bool:
    kind = getattr(recent_transformers(), (config.architectures or [""])[0], None)
    return kind is not None and kind.can_generate() and kind.main_input_name == "input_ids"


def _is_text_encoder(config: PreTrainedConfig) -> bool:
    """Whether it is a base encoder, or has only a pretraining head. A classifier is neither."""
    auto = require("transformers.models.auto.modeling_auto", "transformers")
    masked = auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(config.model_type)
    tables = (auto.MODEL_MAPPING_NAMES, auto.MODEL_FOR_PRETRAINING_MAPPING_NAMES)
    plain = [masked, *(table.get(config.model_type) for table in tables)]
    is_plain = any(name in plain for name in config.architectures or ())
    return masked is not None and is_plain and not config.is_encoder_decoder


def _open_generator(source: Source, options: Options) -> Generator:
    tokenizer = source.load_tokenizer()
    base = load_source(source, options.quantize, parallel=ParallelConfig(tp_size=options.ranks))
    if options.kv_cache_dtype:
        vars(base.generation_config)[CACHE_DTYPE] = options.kv_cache_dtype
    vocabulary = base.config.get_text_config(decoder=True).vocab_size
    language = _language(tokenizer, base.generation_config, vocabulary)

    variants = {options.name: Variant(None, language)}
    folders = {}
    for number, (name, folder) in enumerate(options.adapters.items()):
        adapter = f"adapter{number}"  # peft's names are keys of modules, which take no dot
        folders[adapter] = folder
        variants[name] = Variant(adapter, language)
        if find_file(folder, "tokenizer_config.json"):  # it has the chat template of its training
            own = _language(Source(folder).load_tokenizer(), base.generation_config, vocabulary)
            variants[name] = Variant(adapter, own)

    model = with_independent_adapters(base, folders)
    batcher = open_batcher(model.to(get_accelerator().current_device_name()), options.limits)
    batcher.warm_up()
    assert batcher.limits.context and batcher.limits.max_batch
    return Generator(
        names=list(variants),
        path=batcher.path,
        context=batcher.limits.context,
        max_batch=batcher.limits.max_batch,
        max_queue=COMPLETION_QUEUE if options.max_queue is None else options.max_queue,
        vocabulary=vocabulary,
        engine=batcher,
        variants=variants,
        defaults=base.generation_config,
        is_encoder_decoder=base.config.is_encoder_decoder,
    )


def _language(
    tokenizer: PreTrainedTokenizerBase, defaults: GenerationConfig, vocabulary: int
) -> Language:
    """The tokenizer's EOS token counts too: a chat model's generation_config may lack it."""
    stated = defaults.eos_token_id
    ends = {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id}
    end_tokens = sorted(token for token in ends if token is not None and token < vocabulary)
    grammars = Grammars(tokenizer, vocabulary, end_tokens)
    with contextlib.suppress(ValueError):  # raised again for a request that needs a grammar
        grammars.json_object()  # builds llguidance's token tables before any client waits
    stop_strings = _stop_strings(defaults)
    return Language(
        tokenizer=tokenizer,
        prompts=Prompts(tokenizer),
        grammars=grammars,
        tools=Tools(tokenizer, grammars),
        end_tokens=end_tokens,
        stop_strings=stop_strings,
        stop_token_ids=frozenset(vocabulary_of(tokenizer).control_ids_in("\n".join(stop_strings))),
    )


def _stop_strings(defaults: GenerationConfig) -> list[str]:
    stated = defaults.stop_strings or []
    if isinstance(stated, str):
        return [stated]
    return [text for text in stated if text]


def _open_encoder(source: Source, recipe: Recipe, options: Options) -> Encoder:
    generation_options = {
        "--adapter": options.adapters,
        "--kv-cache-dtype": options.kv_cache_dtype,
        "--cache-tokens": options.limits.cache_tokens,
        "a server on several ranks": options.ranks > 1,
    }
    for flag, value in generation_options.items():
        if value:
            raise ValueError(f"{flag} needs a model that generates, and {source.name} embeds")
    tokenizer = source.load_tokenizer()
    context = _encoder_context(_positions(source), tokenizer, recipe, options.limits.context)
    max_batch = options.limits.max_batch or _EMBEDDING_BATCH
    prompts = Prompts(tokenizer)
    model = load_source(source, options.quantize).to(get_accelerator().current_device_name())
    model.config.use_cache = False  # some embedding models are decoders
    embedder = Embedder(model.base_model, recipe, context, max_batch)
    try:
        (vector,) = embedder.embed(prompts.encode_inputs(["This text warms up the kernels."]))
    except Exception as error:  # transformers' errors come in any type
        raise ValueError(f"{source.name} does not embed a text: {describe(error)}") from error
    return Encoder(
        names=[options.name],
        path="padded batches of the texts that are waiting",
        context=context,
        max_batch=max_batch,
        max_queue=EMBEDDING_QUEUE if options.max_queue is None else options.max_queue,
        vocabulary=model.get_input_embeddings().num_embeddings,
        engine=embedder,
        prompts=prompts,
        recipe=recipe,
        dimensions=len(vector),
    )


def _positions(source: Source) -> int:
    """The model's number of positions, or 0. RoBERTa's start after its `padding_idx`."""
    model = empty_model_of(source)
    stated = max(getattr(model.config, "max_position_embeddings", 0), 0)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return stated if padding is None else stated - padding - 1


def _encoder_context(
    positions: int, tokenizer: PreTrainedTokenizerBase, recipe: Recipe, chosen: int | None
) -> int:
    if chosen is None:
        stated = recipe.max_tokens or tokenizer.model_max_length
        return min(stated, positions or _EMBEDDING_CONTEXT)
    if positions and chosen > positions:
        raise ValueError(f"--context is {chosen}, and the model has {positions} positions")
    return chosen
