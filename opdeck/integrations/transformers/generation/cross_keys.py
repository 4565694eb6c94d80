"""The cross-attention keys and values, which are the same for all beams of an input."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin
from transformers.utils import ModelOutput

from opdeck.graphs.capture import CaptureError, capture_errors
from opdeck.graphs.guards.trace import Trace, UnsupportedCode
from opdeck.graphs.modes import may_replay
from opdeck.integrations.transformers.obstacles import graph_obstacle
from opdeck.nn.layers import is_quantized, is_transposed_linear

from .call import Call
from .kv_cache import split_cache
from .kv_cache.contents import is_shared_by_rows

# A pass of the decoder costs about as much as the keys and values of so many tokens.
_FEWEST_SPARED = 256


def compute_once(call: Call) -> None:
    """Computes them from one beam of each input, where that is faster and gives the same bits."""
    model, cache, beams = call.model, call.cache, call.config.num_beams
    encoded = call.kwargs.get("encoder_outputs")
    if split_cache(cache)[1] is None or not isinstance(encoded, ModelOutput):
        return
    spared = encoded[0].shape[1] * (len(call.ids) - len(call.ids) // beams)
    if spared < _FEWEST_SPARED or call.has_callers_cache or call.group is not None:
        return
    if not (encoded[0].is_cpu and may_replay() and _is_all_quantized(model)):
        return
    if graph_obstacle(model):
        return
    scratch = copy.deepcopy(cache)
    kwargs = _first_beams(call.kwargs, beams)
    kwargs |= {
        call.cache_name: scratch,
        "encoder_outputs": type(encoded)(**_first_beams(encoded, beams)),
    }
    try:
        with capture_errors(), Trace().recording(strict=True):
            model._prefill(call.ids[::beams], call.config, kwargs)
    except (UnsupportedCode, CaptureError):  # the pass for all beams will run that code, or fail so
        return
    for layer in _filled_layers(scratch):
        layer.keys, layer.values = _for_each(layer.keys, beams), _for_each(layer.values, beams)
    cache.cross_attention_cache, cache.is_updated = split_cache(scratch)[1], scratch.is_updated


def reorder(cache: Cache, rows: Tensor, *, are_alike: bool) -> None:
    """If the new rows `are_alike`, they share one copy, which attention then reads only once."""
    for layer in _filled_layers(cache):
        if is_shared_by_rows(layer.keys):
            continue
        layer.reorder_cache(rows[:1] if are_alike else rows)
        if are_alike:
            layer.keys = _for_each(layer.keys, len(rows))
            layer.values = _for_each(layer.values, len(rows))


def give_each_row_its_own(cache: Cache) -> None:
    for layer in _filled_layers(cache):
        if is_shared_by_rows(layer.keys):
            layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()


def _is_all_quantized(model: PreTrainedModel) -> bool:
    """Only a quantized product gives a row the same bits in a batch of any size."""
    head = model.get_output_embeddings()
    layers = (m for m in model.modules() if isinstance(m, nn.Linear) or is_transposed_linear(m))
    return all(is_quantized(layer) for layer in layers if layer is not head)


def _first_beams(arguments: dict[str, Any], beams: int) -> dict[str, Any]:
    return {n: v[::beams] if isinstance(v, Tensor) else v for n, v in arguments.items()}


def _for_each(tensor: Tensor, beams: int) -> Tensor:
    if len(tensor) == 1:
        return tensor.expand(beams, *tensor.shape[1:])
    return tensor.repeat_interleave(beams, 0)


def _filled_layers(cache: Cache) -> list[CacheLayerMixin]:
    cross = split_cache(cache)[1]
    return [] if cross is None else [layer for layer in cross.layers if layer.get_seq_length()]
