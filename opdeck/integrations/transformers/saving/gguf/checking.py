"""Holds the model that a file's settings describe against the one that is being written."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from opdeck.integrations.transformers.release import recent_transformers

from .rope import parameters_by_layer_type, rotation_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Settings are compared by their values, but for these.
_FOR_TRAINING = {
    *("initializer_range", "pretraining_tp", "use_cache", "output_router_logits"),
    *("attention_dropout", "resid_pdrop", "embd_pdrop"),
    *("router_aux_loss_coef", "router_jitter_noise"),
}
_IN_THE_VOCABULARY = {"bos_token_id", "eos_token_id", "pad_token_id"}
_COMPARED_BY_EFFECT = {
    *("tie_word_embeddings", "attention_bias", "mlp_bias", "head_dim"),  # on the tensors
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("rope_parameters", "original_max_position_embeddings"),
}
_ACTIVATIONS = ("hidden_act", "hidden_activation")


def require_same_model(own: "PreTrainedModel", stored: "PreTrainedModel") -> None:
    """Both may be empty. It raises `ValueError`, which names the first setting that differs."""
    differences = (*_values(own.config, stored.config), *_windows(own.config, stored.config))
    for name, wanted, found in (*differences, *_rotations(own, stored)):
        raise ValueError(f"its {name} is {wanted!r:.200}, and the file's would be {found!r:.200}")


Difference = tuple[str, object, object]


def _values(own: "PreTrainedConfig", stored: "PreTrainedConfig") -> Iterator[Difference]:
    """A setting that a later transformers adds is refused, unless it has its default."""
    common = {field.name for field in dataclasses.fields(recent_transformers().PreTrainedConfig)}
    skipped = common | _FOR_TRAINING | _IN_THE_VOCABULARY | _COMPARED_BY_EFFECT
    for field in dataclasses.fields(own):
        if (name := field.name) in skipped:
            continue
        wanted, found = getattr(own, name, None), getattr(stored, name, field.default)
        is_same = _is_same_activation if name in _ACTIVATIONS else _is_same
        if not is_same(wanted, found):
            yield name, wanted, found
    if not getattr(own, "is_causal", True):
        yield "is_causal", False, True


def _is_same(wanted: object, found: object) -> bool:
    if isinstance(wanted, int | float) and isinstance(found, int | float):
        return math.isclose(wanted, found, rel_tol=1e-6)  # a file's floats have 32 bits
    if isinstance(wanted, list | tuple) and isinstance(found, list | tuple):
        return len(wanted) == len(found) and all(map(_is_same, wanted, found))
    return wanted == found or not (wanted or found)


def _is_same_activation(wanted: object, found: object) -> bool:
    """GELU counts as its approximation, as in llama.cpp."""
    functions = recent_transformers().activations.ACT2FN
    x = torch.linspace(-20, 20, 401, device="cpu")
    return wanted == found or torch.allclose(functions[wanted](x), functions[found](x), atol=1e-3)


def _windows(own: "PreTrainedConfig", stored: "PreTrainedConfig") -> Iterator[Difference]:
    for layer, (wanted, found) in enumerate(zip(_layers(own), _layers(stored), strict=True)):
        if wanted != found:
            name = "type" if isinstance(wanted, str) or isinstance(found, str) else "sliding_window"
            yield f"{name} in layer {layer}", wanted, found


def _layers(config: "PreTrainedConfig") -> list[int | str | None]:
    """The window of each that attends, and the type of any other."""
    window = getattr(config, "sliding_window", None)
    if window and window >= config.max_position_embeddings:
        window = None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = {"sliding_attention": window or None, "full_attention": None}
    return [windows.get(kind, kind) for kind in kinds]


def _rotations(own: "PreTrainedModel", stored: "PreTrainedModel") -> Iterator[Difference]:
    wanted, found = (parameters_by_layer_type(model.config) for model in (own, stored))
    longest = own.config.max_position_embeddings
    for layer_type, parameters in wanted.items():
        if layer_type is not None and layer_type not in own.config.layer_types:
            continue
        switch = parameters.get("original_max_position_embeddings") or longest
        for length in (1, switch, switch + 1, 4 * longest):
            a, b = (rotation_of(model, layer_type, length) for model in (own, stored))
            is_same = a.frequencies.shape == b.frequencies.shape and (
                torch.allclose(a.frequencies, b.frequencies, rtol=1e-5, atol=0)
            )
            if not (is_same and _is_same(a.magnitude, b.magnitude)):
                yield "rope_parameters", parameters, found[layer_type]
