"""Checks that the settings to be written would read back as the model that is being saved."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opdeck.inject.families.registry import GGUF_ARCHITECTURES
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.integrations.transformers.sources.gguf.settings import read_file
from opdeck.integrations.transformers.sources.gguf.tensors import Placement, placements
from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.header import TensorInfo, Value
from opdeck.quantization.formats.gguf.settings.part import Shape

from .decoder import empty_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

Difference = tuple[str, object, object]  # a setting, the model's value and the file's

# The settings that are not compared by their values.
_WITHOUT_EFFECT = {
    *("initializer_range", "pretraining_tp", "use_cache", "output_router_logits"),
    *("attention_dropout", "resid_pdrop", "embd_pdrop", "router_aux_loss_coef"),
    *("router_jitter_noise", "num_mtp_layers", "mamba_chunk_size"),
}
_IN_THE_VOCABULARY = {"bos_token_id", "eos_token_id", "pad_token_id"}
_IN_THE_SHAPES = {
    *("tie_word_embeddings", "attention_bias", "mlp_bias", "mamba_conv_bias", "head_dim"),
    *("intermediate_size", "moe_intermediate_size", "num_experts", "use_double_wide_mlp"),
    *("block_multiple_of", "block_ffn_dim_multiplier", "block_auto_adjust_ff_dim"),
    "vocab_size_per_layer_input",
}
_COMPARED_BY_EFFECT = {
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers", "full_attn_idxs"),
    *("rope_parameters", "original_max_position_embeddings", "position_embedding_type"),
    "no_rope_layer_interval",
}
_ACTIVATIONS = ("hidden_act", "hidden_activation")


class _Unwritten(GgufFile):
    """The file that is about to be written, as far as the reader of settings looks at it."""

    def __init__(
        self, keys: dict[str, Value], shapes: Mapping[str, Shape], factors: Mapping[str, Tensor]
    ) -> None:
        self._architectures, self._factors, self.metadata = GGUF_ARCHITECTURES, factors, keys
        self.tensors = {name: TensorInfo(shape, "F32", 0, 0) for name, shape in shapes.items()}

    def read(self, name: str, order: Tensor | None = None) -> Tensor:
        return self._factors[name]


def require_same_model(
    own: "PreTrainedModel",
    keys: dict[str, Value],
    shapes: Mapping[str, Shape],
    factors: Mapping[str, Tensor],
) -> None:
    """Raises for the first difference. `factors` are the tensors that are settings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the reader's warnings do not concern the writer
        file = _Unwritten(keys, shapes, factors)
        settings = read_file(file).settings
    stored = empty_model(recent_transformers().AutoConfig.for_model(**settings))
    differences = chain(
        _values(own.config, stored.config),
        _windows(own.config, stored.config),
        _rotations(own, stored),
        _shapes(shapes, factors, placements(file.architecture, stored)),
    )
    if difference := next(differences, None):
        name, wanted, found = difference
        raise ValueError(f"its {name} is {wanted!r:.200}, and the file's would be {found!r:.200}")


def _values(own: "PreTrainedConfig", stored: "PreTrainedConfig") -> Iterator[Difference]:
    """Compares every setting, so that one from a later transformers must have its default."""
    wanted, found = _settings(own), _settings(stored)
    for name in sorted(wanted.keys() & found.keys()):  # the file's may be of a plainer type
        is_same = _is_same_activation if name in _ACTIVATIONS else _is_same
        if not is_same(wanted[name], found[name]):
            yield name, wanted[name], found[name]


def _settings(config: "PreTrainedConfig") -> dict[str, Any]:
    """The settings to compare by value, with equivalent values normalized."""
    common = dataclasses.fields(recent_transformers().PreTrainedConfig)
    names = {field.name for field in dataclasses.fields(config)} - {field.name for field in common}
    names -= _WITHOUT_EFFECT | _IN_THE_VOCABULARY | _IN_THE_SHAPES | _COMPARED_BY_EFFECT
    values = vars(config)  # as attributes, those that vary by layer raise
    settings = {name: values.get(config.attribute_map.get(name, name)) for name in names}
    settings["is_causal"] = values.get("is_causal", True)
    if settings.get("use_bidirectional_attention") == "vision":
        settings["use_bidirectional_attention"] = None
    if settings.get("enable_moe_block") is False:
        settings["top_k_experts"] = None
    if "no_rope_layers" in settings:
        settings["no_rope_layers"] = config.no_rope_layers[: config.num_hidden_layers]
    is_greedy = values.get("topk_method") == "greedy"
    if "n_group" in settings and (is_greedy or config.topk_group == config.n_group):
        settings |= {"n_group": 1, "topk_group": 1, "topk_method": "greedy"}
    return settings


def _is_same(wanted: object, found: object) -> bool:
    if isinstance(wanted, int | float) and isinstance(found, int | float):
        return math.isclose(wanted, found, rel_tol=1e-5)  # a file's floats have 32 bits
    if isinstance(wanted, list | tuple) and isinstance(found, list | tuple):
        return len(wanted) == len(found) and all(map(_is_same, wanted, found))
    return wanted == found or not (wanted or found)


def _is_same_activation(wanted: object, found: object) -> bool:
    """Compares by value. GELU counts as equal to its tanh approximation, as in llama.cpp."""
    functions = recent_transformers().activations.ACT2FN
    x = torch.linspace(-20, 20, 401, device="cpu")
    return wanted == found or torch.allclose(functions[wanted](x), functions[found](x), atol=1e-3)


def _windows(own: "PreTrainedConfig", stored: "PreTrainedConfig") -> Iterator[Difference]:
    for layer, (wanted, found) in enumerate(zip(_layers(own), _layers(stored), strict=True)):
        if wanted != found:
            name = "type" if isinstance(wanted, str) or isinstance(found, str) else "sliding_window"
            yield f"{name} in layer {layer}", wanted, found


def _layers(config: "PreTrainedConfig") -> list[int | str | None]:
    """The sliding window of each attention layer, and the type of every other layer."""
    window = getattr(config, "sliding_window", None)
    if window and window >= config.max_position_embeddings:
        window = None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = {"sliding_attention": window or None, "full_attention": None}
    return [windows.get(kind, kind) for kind in kinds]


def _rotations(own: "PreTrainedModel", stored: "PreTrainedModel") -> Iterator[Difference]:
    config, rope = own.config, own.config.rope_parameters or {}
    by_layer_type = {None: rope} if "rope_type" in rope else rope
    for layer_type, parameters in by_layer_type.items():
        if layer_type is not None and layer_type not in config.layer_types:
            continue
        switch = (
            parameters.get("original_max_position_embeddings") or config.max_position_embeddings
        )
        for length in (1, switch, switch + 1, 4 * config.max_position_embeddings):
            if not _is_same(*(_rotation(model, layer_type, length) for model in (own, stored))):
                yield "rope_parameters", rope, stored.config.rope_parameters


def _rotation(model: "PreTrainedModel", layer_type: str | None, length: int) -> list[float]:
    """The cosines and sines that transformers gives position 1 in a sequence of that length."""
    if (blank := getattr(model.base_model, "rotary_emb", None)) is None:
        return []
    config = copy.deepcopy(model.config)
    with torch.device("cpu"):
        arguments = [torch.zeros(1), torch.tensor([[1, length - 1]])]
        results = type(blank)(config)(*arguments, *([layer_type] if layer_type else []))
    stacked = torch.view_as_real(results) if torch.is_tensor(results) else torch.stack(results, -1)
    return stacked[0, 0].flatten().tolist()


def _shapes(
    shapes: Mapping[str, Shape], factors: Mapping[str, Tensor], places: Mapping[str, Placement]
) -> Iterator[Difference]:
    """Compares the tensors to be written with those that the reader will look for."""
    unplaced = {name: shape for name, shape in shapes.items() if name not in factors}
    for place in places.values():
        for name, shape in place.tensors.items():
            own = unplaced.pop(name, None)
            if own != shape and (own is not None or place.stored.default is None):
                yield f"tensor {name}", own, shape
    for name, shape in unplaced.items():
        yield f"tensor {name}", shape, None
