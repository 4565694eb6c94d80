"""Converts the tensors of a saved folder into the state dict of a model that is in memory."""

import copy

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

from opdeck.integrations.transformers.folders.names import conversions_of
from opdeck.nn import QuantizedWeight
from opdeck.nn.layers import is_transposed
from opdeck.quantization.formats import compact_parts, compressed_tensors
from opdeck.quantization.weight import as_weight


def join_saved_weights(
    model: PreTrainedModel, state: dict[str, Tensor], prefix: str, quantized: list[str]
) -> None:
    """Replaces each weight's parts in `state` by the weight. If that fails, `state` is unchanged.

    `quantized` has the names of the weights whose codes and scales it holds.
    """
    tensors = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
    names = [name.removeprefix(prefix) for name in quantized]
    own = dict(model.named_parameters(remove_duplicate=False))
    own |= model.named_buffers(remove_duplicate=False)
    if any(f"{name}_scale" in own for name in names):  # another library's layers
        return
    sizes = {weight.group_size for weight in own.values() if isinstance(weight, QuantizedWeight)}
    settings = {"opdeck": {"ragged_group_sizes": sorted(sizes)}}
    conversions = conversions_of(model)
    for name in names:
        keys = {part: part.format(name) for part in compressed_tensors.PARTS}
        parts = {part: tensors.pop(key) for part, key in keys.items() if key in tensors}
        held = own.get(_own_name(model, name, conversions, own)[0])
        form = compact_parts.form_of(held.to_local()) if isinstance(held, QuantizedWeight) else None
        try:
            with_form = compressed_tensors.with_form(settings, form)
            tensors[name] = compressed_tensors.read(parts, with_form)
        except ValueError as error:
            raise ValueError(f"cannot load {name}: {error}") from None
    for target in model.all_tied_weights_keys:  # a tied head has only these
        for part in ("scale", "zero_point"):
            tensors.pop(f"{target}_{part}", None)
    tensors = _under_own_names(model, tensors, conversions, own)
    for target, source in model.all_tied_weights_keys.items():
        if source in tensors and own.get(target) is own.get(source):
            tensors.setdefault(target, tensors[source])
    for key in [key for key in state if key.startswith(prefix)]:
        del state[key]
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedWeight) and name in own:
            tensor = as_weight(tensor, own[name].dtype)
            if not isinstance(own[name], QuantizedWeight):
                needs_transposing = is_transposed(model.get_submodule(name.rpartition(".")[0]))
                tensor = tensor.dequantize().mT if needs_transposing else tensor.dequantize()
        state[prefix + name] = tensor


def _own_name(
    model: PreTrainedModel, key: str, conversions: list[WeightTransform], own: dict[str, Tensor]
) -> tuple[str, str | None]:
    """The parameter that a file's tensor goes into, and the pattern of any converter on its way."""
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    renamings = [each for each in conversions if each not in converters]
    name, pattern = key, None
    for applying in ([], converters):  # a folder may have been saved without the converters
        if name not in own:
            name, pattern = rename_source_key(
                key, renamings, applying, model.base_model_prefix, own
            )
    return name, pattern


def _under_own_names(
    model: PreTrainedModel,
    tensors: dict[str, Tensor],
    conversions: list[WeightTransform],
    own: dict[str, Tensor],
) -> dict[str, Tensor]:
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    renamed, collecting = {}, {}
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = _own_name(model, key, conversions, own)
        if pattern is None:
            renamed[name] = tensors[key]
            continue
        if name not in collecting:
            collecting[name] = copy.deepcopy(
                next(c for c in converters if pattern in c.source_patterns)
            )
        collecting[name].add_tensor(name, key, pattern, tensors[key])
    for name, converter in collecting.items():
        renamed |= converter.convert(name, model=model, config=model.config)
    return renamed
