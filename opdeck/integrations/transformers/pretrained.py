"""`load_model` and `load_tokenizer`: transformers' own loading, for more kinds of file."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import torch

from opdeck.inject.injection import quantize_the_rest
from opdeck.inject.quantize.planning import check_mode
from opdeck.parallel.parallelize import ParallelConfig

from .attachment import attach, forget_quantizer, quantization_mode
from .folders.finding import naming_damage
from .folders.generation_settings import overlooked_generation_settings
from .folders.notes import is_saved_by_opdeck
from .folders.one_save import reading_one_save
from .loading.report import check_report
from .release import recent_transformers, require_registration, using_internals
from .sources.source import Source

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    from opdeck.parallel import Policy

    from .config import Observer


def load_tokenizer(source: str | os.PathLike[str]) -> "PreTrainedTokenizerBase":
    """Load the tokenizer of anything that `load_model` opens.

    The tokenizer of a GGUF file gives the same token ids as llama.cpp.
    """
    return Source(source).load_tokenizer()


def load_model(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    exclude: str | Iterable[str] = (),
    injection_policy: "Mapping[type, Policy | str | Iterable[str]] | None" = None,
    tp_size: int = 1,
    dtype: torch.dtype | None = None,
    model_class: type | None = None,
    device_mesh: "DeviceMesh | None" = None,
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
) -> "PreTrainedModel":
    """Load a transformers model onto opdeck's kernels, on the CPU and in evaluation mode.

    A float checkpoint is treated as by `inject_model`, but is quantized and sharded as it is read.
    A quantized one is not quantized again. Unlike in `from_pretrained`, a missing or misshapen
    tensor is an error, and so is an unused one inside a layer. Other unused tensors, such as
    another head's, give a warning.

    Args:
        source: A folder or a hub name, with a float, opdeck, GPTQ, AWQ or compressed-tensors
            checkpoint. Or a GGUF file, which on the hub is `"owner/model/file.gguf"`. Or the single
            file that opdeck's first release wrote.
        quantize: `"int8"` or `"int4"`. In another project's quantized checkpoint, it applies to the
            layers that are still in float.
        exclude: Patterns of the modules to leave in float, as for `inject_model`.
        injection_policy: As for `inject_model`.
        tp_size: The number of ranks to shard the model over. Each keeps only its shards.
        dtype: The dtype of everything that is not quantized. The default is float32, or the one
            that opdeck saved.
        model_class: The class to load, in place of the checkpoint's architecture.
        device_mesh: As for `inject_model`.
        sequence_parallel: As for `inject_model`.
        loss_parallel: As for `inject_model`.

    Raises:
        ValueError: If the checkpoint is damaged, does not fit its configuration, or has a
            quantization setting that opdeck cannot apply. Also if opdeck quantized it, and
            `quantize` or `exclude` asks for something else.
    """
    parallel = ParallelConfig(
        injection_policy, tp_size, device_mesh, sequence_parallel, loss_parallel
    )
    return load_source(
        Source(source), quantize, exclude, parallel=parallel, dtype=dtype, model_class=model_class
    )


def load_source(
    source: Source,
    quantize: str | None,
    exclude: str | Iterable[str] = (),
    *,
    parallel: ParallelConfig | None = None,
    dtype: torch.dtype | None = None,
    model_class: type | None = None,
    observer: "Observer | None" = None,
    for_gguf: bool = False,
) -> "PreTrainedModel":
    """`load_model`, for a caller that has opened the source already."""
    check_mode(quantize)
    with reading_one_save(source.name):
        config, file = source.read_config(), source.file
        require_registration("load_model")
        with using_internals("load_model"):
            from .config import LoadOptions, QuantizationConfig

        model_class = _architecture(config, model_class)
        has_generation_file = not file and model_class.can_generate()
        generation = overlooked_generation_settings(source.name) if has_generation_file else None
        stored = source.take_settings(config)
        is_ours = file.is_opdecks if file else is_saved_by_opdeck(stored)
        if is_ours and exclude:
            raise ValueError(
                f"{source.name} is already quantized; exclude needs the float checkpoint"
            )
        if stored is None and quantize:
            wanted = QuantizationConfig(quantize, exclude)
        else:
            wanted = QuantizationConfig.of_checkpoint(stored)
        wanted.load_options = LoadOptions(parallel, observer, for_gguf)
        from_file = {"state_dict": file.read_tensors(_empty(config, model_class))} if file else {}
        with naming_damage(source.name), torch.random.fork_rng(devices=[]):
            model, report = model_class.from_pretrained(
                None if file else source.name,
                config=config,
                dtype=dtype or ("auto" if is_ours else torch.float32),
                quantization_config=wanted,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **from_file,
            )
    check_report(file.path if file else source.name, model, report)
    model.name_or_path = model.config.name_or_path = source.name
    if file:
        file.set_generation_config(model)
    elif generation is not None:
        model.generation_config = recent_transformers().GenerationConfig.from_dict(generation)
    if is_ours and quantize not in (None, mode := quantization_mode(model)):
        raise ValueError(
            f"{source.name} is already quantized to {mode}; {quantize} needs the float checkpoint"
        )
    if stored is not None and quantize and not is_ours:
        quantize_the_rest(model, quantize, exclude, for_gguf=for_gguf)
    forget_quantizer(model)  # so that it is like an injected model, which `half()` works on
    attach(model)
    return model


def empty_model_of(source: Source) -> "PreTrainedModel":
    """The source's model in float, on the meta device."""
    source.take_settings(config := source.read_config())
    return _empty(config, _architecture(config, None))


def _architecture(config: "PreTrainedConfig", chosen: type | None) -> "type[PreTrainedModel]":
    names = config.architectures
    if chosen is not None and not hasattr(chosen, "_from_config"):  # an Auto class needs a path
        with torch.device("meta"):
            return type(chosen.from_config(copy.deepcopy(config)))  # type: ignore[attr-defined]
    if model_class := chosen or getattr(recent_transformers(), names[0] if names else "", None):
        return model_class
    raise ValueError(f"transformers has no architecture among {names}: pass model_class")


def _empty(config: "PreTrainedConfig", fallback: "type[PreTrainedModel]") -> "PreTrainedModel":
    """The model that was stored, which need not be of the class that is loaded."""
    stored_class = getattr(recent_transformers(), config.architectures[0], fallback)
    with torch.device("meta"):
        return stored_class._from_config(copy.deepcopy(config))
