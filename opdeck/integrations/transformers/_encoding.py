"""A quantized model's state dict as a checkpoint's tensors and settings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import base

from opdeck import inject
from opdeck.formats import compressed_tensors
from opdeck.nn import QuantizedLinear, QuantizedModule, QuantizedWeight, as_weight, with_weights

from ._description import Notes, describe, is_expert, without_prefix


def encode(model: Any, state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    state = with_weights(state)
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    weights = {name: t for name, t in state.items() if isinstance(t, QuantizedWeight)}
    floats = remove_tied_weights_from_state_dict(
        {n: t for n, t in state.items() if n not in weights}, model
    )
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in weights}
    tied_to = _declared_ties(model, weights)
    # transformers initialises an embedding through its `weight`, which packed codes would lack.
    tables = {tied_to.get(n, n) for n, owner in owners.items() if isinstance(owner, nn.Embedding)}
    notes, conversions = _notes(model, weights, owners), conversions_of(model)
    if obstacle := _obstacle(model, owners, conversions, floats):
        notes.has_original_format = False
        conversions = [each for each in conversions if not isinstance(each, WeightConverter)]

    with attributes(model, _weight_conversions=conversions):
        tensors = revert_weight_conversion(model, floats)
        stored = revert_weight_conversion(model, dict(weights))
    own_names = {id(weight): name for name, weight in weights.items()}
    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    schemes = {}
    for key, weight in stored.items():
        if (name := own_names.get(id(weight), key)) in weights:
            key = _loadable_key(model, renamings, key, name)
        if not isinstance(weight := as_weight(weight, weight.dtype), QuantizedWeight):
            tensors[key] = weight
            continue
        parts, scheme = compressed_tensors.write(weight, tied_to.get(name, name) not in tables)
        if name in tied_to:
            parts = {p: t for p, t in parts.items() if "{}" in parts and p != "{}"}
        module, _, parameter = key.rpartition(".")
        tensors |= {f"{module}.{part.format(parameter)}": t for part, t in parts.items()}
        schemes[module] = schemes[name.rpartition(".")[0]] = scheme
        if "{}_offset" in parts:
            obstacle = obstacle or "free offsets"
    if len({scheme for name, scheme in schemes.items() if is_expert(name)}) > 1:
        obstacle = obstacle or "experts of several schemes"
    return tensors, describe(model, schemes, notes, obstacle)


def _loadable_key(model: Any, renamings: list[Any], reverted: str, own: str) -> str:
    """A renaming that spells a weight's whole name out does not apply to the weight's parts."""
    for key in (reverted, own):
        loaded_as = rename_source_key(f"{key}_scale", renamings, [])[0]
        if without_prefix(model, loaded_as) == without_prefix(model, f"{own}_scale"):
            return key
    raise ValueError(f"cannot save {own}: transformers would load it under another name")


def _declared_ties(model: Any, weights: dict[str, Any]) -> dict[str, str]:
    """Those that transformers makes again on loading, and that the model still has."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    return {
        target: source
        for target, source in ties.items()
        if target in weights
        and source in weights
        and model.get_parameter(target) is model.get_parameter(source)
    }


def conversions_of(model: Any) -> list[Any]:
    """From a checkpoint's names and shapes to the model's, as `save_pretrained` reverts them."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return used
    known = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in known if type(each).__name__ != "PrefixChange"]


def _obstacle(
    model: Any, owners: dict[str, Any], conversions: list[Any], floats: dict[str, Tensor]
) -> str | None:
    """Why compressed-tensors' loaders could not put the weights in their places."""
    if any(getattr(p, "packing", None) == "reordered" for p in model.parameters()):
        return "act-order groups"
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    kinds = {type(operation).__name__ for each in converters for operation in each.operations}
    targets = [target for each in converters for target in each.target_patterns]
    if kinds - {"MergeModulelist", "Concatenate"} or any("experts." not in t for t in targets):
        return "converted tensors"
    if converters and any(".experts." in name for name in floats):
        return "some experts in float"
    replaced = getattr(base, "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    if kinds := {type(module).__name__ for module in model.modules()} & replaced.keys():
        return min(kinds)
    for name, module in owners.items():
        if (
            "nf" in vars(module)
            or vars(module).get("_was_transposed")
            or inject.is_transposed(module)
        ):
            return "transposed layers"
        is_stack = bool(converters) and ".experts." in name and "has_gate" in vars(module)
        if not (
            is_stack or (isinstance(module, (nn.Linear, nn.Embedding)) and name.endswith(".weight"))
        ):
            return type(module).__name__
    return None


def _notes(model: Any, weights: dict[str, Any], owners: dict[str, Any]) -> Notes:
    unchanged = {
        n.rpartition(".")[0] for n, m in owners.items() if not isinstance(m, QuantizedModule)
    }
    return Notes(
        parameters=sorted({"weight", *(name.rpartition(".")[2] for name in weights)}),
        ragged_group_sizes=sorted(
            {w.group_size for w in weights.values() if w.shape[-1] % w.group_size}
        ),
        unchanged_modules=sorted(without_prefix(model, name) for name in unchanged),
        has_precise_head=type(inject.output_head(model)) is not QuantizedLinear,
        dtype=str(model.dtype).removeprefix("torch."),
        buffer_dtypes={
            without_prefix(model, name): str(buffer.dtype).removeprefix("torch.")
            for name, buffer in model.named_buffers()
            if buffer.dtype in (torch.bfloat16, torch.float16)
        },
    )


@contextlib.contextmanager
def attributes(owner: object, **values: Any) -> Iterator[None]:
    """Sets them for the block."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
