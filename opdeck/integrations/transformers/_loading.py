"""`load_model` and `save_model`: transformers' own loading and saving, for more kinds of file."""

import copy
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opdeck import inject
from opdeck.formats import FILE_NAME, GgufFile, SavedModel, compressed_tensors
from opdeck.nn import QuantizedWeight
from opdeck.parallel import Split

from ._description import Notes, without_prefix
from ._files import find_file, find_gguf, naming_damage
from ._release import recent_transformers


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
    split = Split(injection_policy, tp_size, device_mesh, sequence_parallel, loss_parallel)
    return load_with(None, os.fspath(source), quantize, exclude, split, dtype, model_class)


def load_with(
    observer: Any,
    source: str,
    quantize: str | None,
    exclude: Any = (),
    split: Split | None = None,
    dtype: Any = None,
    model_class: Any = None,
) -> Any:
    """`observer(name, floats, quantized, layers)` is shown each layer that is quantized."""
    inject.check_mode(quantize)
    config, file = _open(source)
    stored = _stored_settings(source, config, file)
    is_ours = isinstance(file, SavedModel) or (file is None and "opdeck" in (stored or {}))
    if stored is not None and is_ours and exclude:
        raise ValueError(f"{source} is already quantized; exclude needs the float checkpoint")
    split = split or Split()
    model_class = _architecture(config, model_class)
    from ._config import QuantizationConfig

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
    _check_report(file.path if file else source, report)
    inject.forget_quantizer(model)
    model.name_or_path = model.config.name_or_path = source
    if isinstance(file, SavedModel) and (generation := file.manifest["generation_config"]):
        model.generation_config = recent_transformers().GenerationConfig.from_dict(generation)
    if is_ours and quantize and inject.MODES[quantize] != (bits := min(_bits_of(model))):
        raise ValueError(
            f"{source} is already quantized to int{bits}; {quantize} needs the float checkpoint"
        )
    if stored is not None and quantize and not is_ours:
        inject.quantize_the_rest(model, quantize, exclude)
    return model


def is_quantized(source: str) -> bool:
    return _stored_settings(source, *_open(source)) is not None


def read_config(source: str) -> Any:
    return _open(source)[0]


def _open(source: str) -> tuple[Any, Any]:
    """The configuration; and the file, if transformers cannot read it."""
    transformers = recent_transformers()
    file: Any = None
    if path := find_gguf(source):
        settings = (file := GgufFile(path)).settings
        config = transformers.AutoConfig.for_model(**settings)
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    elif (path := find_file(source, FILE_NAME)) and not _is_outdated(source, path):
        settings = (file := SavedModel(path)).manifest["config"]
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        config.architectures = [file.manifest["class"]]
        config.dtype = getattr(torch, file.manifest["dtype"])
    else:
        config = transformers.AutoConfig.from_pretrained(source)
    return config, file


def _is_outdated(source: str, first_release: Path) -> bool:
    """A save without opdeck leaves that file beside its own."""
    others = Path(source).glob("model.safetensors*")
    newer = [p for p in others if p.stat().st_mtime_ns > first_release.stat().st_mtime_ns]
    if newer:
        warnings.warn(f"loading {newer[0]}, since {first_release} is older", stacklevel=2)
    return bool(newer)


def _stored_settings(source: str, config: Any, file: Any) -> dict[str, Any] | None:
    """None for a float checkpoint."""
    if file is not None:
        notes = Notes(has_original_format=False, is_from_files=False)
        is_float = isinstance(file, GgufFile) and not file.is_quantized
        return None if is_float else notes.added_to({"quant_method": compressed_tensors.METHOD})
    settings = getattr(config, "quantization_config", None)
    if settings is None and (path := find_file(source, "quantize_config.json")):  # early GPTQ's
        with naming_damage(source):
            return {"quant_method": "gptq", **json.loads(path.read_bytes())}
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
        return file.state(dict(model.named_parameters(remove_duplicate=False)))
    rounded = {
        without_prefix(model, name): kind for name, kind in file.manifest["buffer_dtypes"].items()
    }
    stored["opdeck"].update(dtype=file.manifest["dtype"], buffer_dtypes=rounded)
    layers = {n: m for n, m in model.named_modules() if getattr(m, "weight", None) is not None}
    return file.state({name: inject.matrices(m)["weight"].shape for name, m in layers.items()})


def _check_report(source: Any, report: dict[str, Any]) -> None:
    """`from_pretrained` makes up what it cannot load, for a head that is to be trained."""
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(
            f"{source}: {name} has shape {list(found)}, but its model needs {list(wanted)}"
        )
    if report["missing_keys"]:
        raise ValueError(f"{source} holds no tensor {min(report['missing_keys'])}")
    if unused := sorted(report["unexpected_keys"]):
        warnings.warn(
            f"{source} has {len(unused)} tensors that the model does not use, such as {unused[0]}",
            stacklevel=4,
        )


def _bits_of(model: nn.Module) -> set[int]:
    return {p.bits for p in model.parameters() if isinstance(p, QuantizedWeight)}
