"""`load_model` and `save_model`: transformers' own loading and saving, for more kinds of file."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._migrations.single_file import SavedModel
from opdeck.inject.injection import quantize_the_rest
from opdeck.inject.quantize.dequantizing import forget_quantizer
from opdeck.inject.quantize.layers import matrices
from opdeck.inject.quantize.planning import MODES, check_mode
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.integrations.transformers.saving.description import Notes, without_prefix
from opdeck.nn import QuantizedWeight
from opdeck.parallel.parallelize import ParallelConfig
from opdeck.quantization.formats import compressed_tensors
from opdeck.quantization.formats.gguf.file import GgufFile

from .files import naming_damage
from .reading import reading_one_save
from .source import Source
from .stored_settings import with_quantize_config
from .unused import check_unused


def save_model(model: nn.Module, folder: str | os.PathLike[str]) -> Path:
    """`model.save_pretrained(folder)`. It returns the path of the weights, or of their index."""
    if not isinstance(model, recent_transformers().PreTrainedModel):
        raise TypeError("save_model takes a transformers model; save any other's state_dict()")
    if not _bits_of(model):
        raise ValueError("the model has no quantized layer; save it with save_pretrained")
    type(model).save_pretrained(model, folder)
    index = Path(folder, "model.safetensors.index.json")
    return index if index.exists() else Path(folder, "model.safetensors")


def load_model(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    exclude: str | Iterable[str] = (),
    injection_policy: Mapping[type, Any] | None = None,
    tp_size: int = 1,
    dtype: torch.dtype | None = None,
    model_class: type | None = None,
    device_mesh: Any = None,
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
) -> Any:
    """Load a model from a folder, the hub or a GGUF file, injected and in evaluation mode.

    A float checkpoint is treated as by `inject_model`, but is never in memory whole. One that is
    quantized keeps its codes; in another project's, `quantize` applies to the layers left in float.
    `dtype` is that of everything unquantized: by default float32, or as opdeck saved it.
    `model_class` overrides the configuration's architecture.
    """
    split = ParallelConfig(injection_policy, tp_size, device_mesh, sequence_parallel, loss_parallel)
    return load_with(None, Source(source), quantize, exclude, split, dtype, model_class)


def load_with(
    observer: Any,
    opened: Source,
    quantize: str | None,
    exclude: Any = (),
    split: ParallelConfig | None = None,
    dtype: Any = None,
    model_class: Any = None,
) -> Any:
    """`observer(name, floats, quantized, layers)` is shown each layer that is quantized."""
    check_mode(quantize)
    with reading_one_save(opened.name):
        return _load(observer, opened, quantize, exclude, split, dtype, model_class)


def _load(
    observer: Any,
    opened: Source,
    quantize: str | None,
    exclude: str | Iterable[str],
    split: ParallelConfig | None,
    dtype: torch.dtype | None,
    model_class: Any,
) -> Any:
    source, config, file = opened.name, opened.read_config(), opened.file
    stored = _stored_settings(source, config, file)
    is_ours = isinstance(file, SavedModel) or (file is None and "opdeck" in (stored or {}))
    if stored is not None and is_ours and exclude:
        raise ValueError(f"{source} is already quantized; exclude needs the float checkpoint")
    split = split or ParallelConfig()
    model_class = _architecture(config, model_class)
    from opdeck.integrations.transformers.config import QuantizationConfig

    options: dict[str, Any] = {
        "config": config,
        "dtype": dtype or ("auto" if is_ours else torch.float32),
    }
    if file is not None:
        options["state_dict"] = _state(file, model_class, config, stored)
    if stored is not None:
        config.quantization_config = {"quant_method": "opdeck", "stored": stored, "split": split}
    else:
        wanted = options["quantization_config"] = QuantizationConfig(exclude=exclude)
        wanted.quantize, wanted._split, wanted._observer = quantize, split, observer
    with naming_damage(source), torch.random.fork_rng(devices=[]):
        model, report = model_class.from_pretrained(
            None if file else source,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    _check_report(file.path if file else source, model, report)
    forget_quantizer(model)
    model.name_or_path = model.config.name_or_path = source
    if isinstance(file, SavedModel) and (generation := file.manifest["generation_config"]):
        model.generation_config = recent_transformers().GenerationConfig.from_dict(generation)
    if isinstance(file, GgufFile) and file.suppressed_ids and model.can_generate():
        model.generation_config.suppress_tokens = file.suppressed_ids
    if is_ours and quantize and MODES[quantize] != (bits := min(_bits_of(model))):
        raise ValueError(
            f"{source} is already quantized to int{bits}; {quantize} needs the float checkpoint"
        )
    if stored is not None and quantize and not is_ours:
        quantize_the_rest(model, quantize, exclude)
    return model


def is_quantized(source: Source) -> bool:
    return _stored_settings(source.name, source.read_config(), source.file) is not None


def _stored_settings(source: str, config: Any, file: Any) -> dict[str, Any] | None:
    """None for a float checkpoint."""
    if file is not None:
        notes = Notes(has_original_format=False, is_from_files=False)
        is_float = isinstance(file, GgufFile) and not file.is_quantized
        return None if is_float else notes.added_to({"quant_method": compressed_tensors.METHOD})
    settings = getattr(config, "quantization_config", None)
    settings = with_quantize_config(source, settings)
    if settings is not None and settings.get("quant_method") == "opdeck":  # a wish, and no record
        del config.quantization_config
        return None
    return settings


def _architecture(config: Any, chosen: Any) -> Any:
    names = config.architectures
    if chosen is not None and not hasattr(chosen, "_from_config"):  # an Auto class needs a path
        with torch.device("meta"):
            return type(chosen.from_config(copy.deepcopy(config)))
    if model_class := chosen or getattr(recent_transformers(), names[0] if names else "", None):
        return model_class
    raise ValueError(f"transformers has no architecture among {names}: pass model_class")


def _state(file: Any, model_class: Any, config: Any, stored: Any) -> dict[str, Tensor]:
    with torch.device("meta"):
        stored_class = getattr(recent_transformers(), config.architectures[0], model_class)
        model = stored_class._from_config(copy.deepcopy(config))
    if isinstance(file, GgufFile):
        parameters = model.named_parameters(remove_duplicate=False)
        return file.state({name: value.shape for name, value in parameters}, config.head_dim)
    rounded = {
        without_prefix(model, name): kind for name, kind in file.manifest["buffer_dtypes"].items()
    }
    stored["opdeck"].update(dtype=file.manifest["dtype"], buffer_dtypes=rounded)
    layers = {n: m for n, m in model.named_modules() if getattr(m, "weight", None) is not None}
    return file.state({name: matrices(m)["weight"].shape for name, m in layers.items()})


def _check_report(source: Any, model: nn.Module, report: dict[str, Any]) -> None:
    """`from_pretrained` makes up what it cannot load, for a head that is to be trained."""
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{source}: {name} has shape {list(found)}, but its model needs {list(wanted)}"
        )
    if report["missing_keys"]:
        raise ValueError(f"{source} holds no tensor {min(report['missing_keys'])}")
    check_unused(source, model, sorted(report["unexpected_keys"]))


def _bits_of(model: nn.Module) -> set[int]:
    return {p.bits for p in model.parameters() if isinstance(p, QuantizedWeight)}
