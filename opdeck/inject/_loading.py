"""`load_model`: builds a model without weights, and fills it in one layer at a time."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._optional import require
from opdeck.formats import FILE_NAME, FloatCheckpoint, SavedModel, find_file, stored_tensors
from opdeck.nn import QuantizedWeight, from_tiles
from opdeck.parallel import local_slices, shard_model

from ._inject import finish
from ._quantizing import MODES, check_mode, plan_quantization, quantize_layers


def load_model(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    exclude: str | Iterable[str] = (),
    injection_policy: Mapping[type, Any] | None = None,
    tp_size: int = 1,
    dtype: torch.dtype | None = None,
    model_class: type | None = None,
) -> Any:
    """Load a transformers model from a folder or the hub, injected and in evaluation mode.

    A folder that `save_model` wrote comes back as it was saved. A float checkpoint is treated as
    by `inject_model`, but is never in memory whole, and a rank reads only its own slices. `dtype`
    (default: float32) is that of everything left unquantized. `model_class` overrides the
    configuration's architecture.
    """
    check_mode(quantize)
    source = os.fspath(source)
    if path := find_file(source, FILE_NAME):
        saved = SavedModel(path)
        bits = min(bits for bits, _ in saved.manifest["layers"].values())
        if tp_size != 1 or exclude or (quantize and MODES[quantize] != bits):
            raise ValueError(
                f"{path} is already quantized to int{bits}; another quantize, exclude or tp_size "
                "needs the float checkpoint"
            )
        model = _from_saved(saved, model_class)
        finish(model)
        return model.to(dtype) if dtype else model

    transformers = require("transformers", "transformers")
    config = transformers.AutoConfig.from_pretrained(source)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{source} was quantized by another library; opdeck needs float weights")
    checkpoint = FloatCheckpoint(source)
    model = _without_weights(config, model_class, config.architectures, dtype or torch.float32)
    # T5 v1.1 has a head of its own, though its configuration ties it.
    _untie(model, functools.partial(checkpoint.differ, prefix=model.base_model_prefix))
    plan = plan_quantization(model, quantize, exclude) if quantize else {}
    shard_model(model, injection_policy, tp_size)
    filler = _Filler(model, checkpoint)
    quantize_layers(model, plan, filler.fill_weight)
    filler.fill_the_rest()
    if model.can_generate() and find_file(source, "generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    finish(model)
    return model


def _from_saved(saved: SavedModel, model_class: type | None) -> Any:
    transformers, manifest = require("transformers", "transformers"), saved.manifest
    settings = manifest["config"]
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    dtype = getattr(torch, manifest["dtype"])
    model = _without_weights(config, model_class, [manifest["class"]], dtype)
    if generation := manifest["generation_config"]:
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    # The file, not the configuration, says which weights were tied when it was saved.
    stored = manifest["checksums"].keys()
    _untie(
        model, lambda _, name: name in stored or name.removesuffix("weight") + "packed" in stored
    )
    quantize_layers(model, manifest["layers"])
    for name, buffer in model.named_buffers():
        if name in manifest["buffer_dtypes"]:
            buffer.data = buffer.to(getattr(torch, manifest["buffer_dtypes"][name]))
    wanted = stored_tensors(model)
    if odd := sorted(wanted.keys() ^ stored):
        raise ValueError(f"{saved.path} does not fit {type(model).__name__}: look at {odd[:3]}")
    tensor: Any
    for name, tensor in wanted.items():
        value = saved.tensor(name)
        is_packed = isinstance(tensor, QuantizedWeight)
        if value.shape != (shape := tensor._layout.shape if is_packed else tensor.shape):
            raise ValueError(f"{saved.path}: {name} does not have shape {list(shape)}")
        _fill(tensor, from_tiles(value, tensor._layout, tensor.dtype) if is_packed else value)
    return model


class _Filler:
    def __init__(self, model: Any, checkpoint: FloatCheckpoint) -> None:
        self._model, self._checkpoint = model, checkpoint
        self._slices = local_slices(model)
        self._names: dict[int, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            self._names.setdefault(id(tensor), []).append(name)

    def fill_weight(self, layer: Any) -> None:
        self._read(layer.weight, self._names[id(layer.weight)])

    def fill_the_rest(self) -> None:
        for name, tensor in stored_tensors(self._model).items():
            if not name.endswith(".packed"):
                self._read(tensor, self._names[id(tensor)])

    def _read(self, tensor: Tensor, names: list[str]) -> None:
        _, dim, ranges = self._slices.get(names[0], ("", None, []))
        prefix = self._model.base_model_prefix
        _fill(tensor, self._checkpoint.read(names, prefix, tensor, dim, ranges))


def _fill(tensor: Tensor, value: Tensor) -> None:
    """Give a tensor its values under the same identity, which keeps every tie."""
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, value)


def _untie(model: nn.Module, is_separate: Callable[[str, str], bool]) -> None:
    """Give a tied parameter's later name its own, if `is_separate(first name, later name)`."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name != first_names[parameter] and is_separate(first_names[parameter], name):
            owner, _, attribute = name.rpartition(".")
            own = nn.Parameter(torch.empty_like(parameter))
            setattr(model.get_submodule(owner), attribute, own)


def _without_weights(
    config: Any, model_class: Any, names: list[str] | None, dtype: torch.dtype
) -> Any:
    transformers = require("transformers", "transformers")
    model_class = model_class or getattr(transformers, names[0] if names else "", None)
    if model_class is None:
        raise ValueError(f"transformers has no architecture among {names}: pass model_class")
    build = getattr(model_class, "_from_config", None) or model_class.from_config
    with _parameters_on_meta(), torch.random.fork_rng(devices=[]):
        return build(config, dtype=dtype).eval()


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves computed buffers, which no file holds, real."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
