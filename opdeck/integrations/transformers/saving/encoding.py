"""A quantized model's state dict as a checkpoint's tensors and settings."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import base

from opdeck._utils.tensors import is_dtensor
from opdeck.inject.quantize.input_rounding import has_precise_head, rounds_per_token
from opdeck.integrations.overrides import overriding
from opdeck.integrations.transformers.config import QuantizationConfig
from opdeck.integrations.transformers.folders.names import conversions_of, without_prefix
from opdeck.integrations.transformers.folders.notes import COMPACT_VERSION, PER_TOKEN_KEY, Notes
from opdeck.nn import QuantizedWeight
from opdeck.nn.layers import float_class, is_adopted, is_transposed, was_transposed
from opdeck.quantization.formats import compact_parts, compressed_tensors
from opdeck.quantization.formats.compact_parts import Form
from opdeck.quantization.formats.compressed_tensors import Scheme
from opdeck.quantization.weight import as_weight

from .description import describe, is_expert


class Encoder:
    """Encodes a model's tensors, all at once or in batches. `state` lists all that will come."""

    def __init__(self, model: PreTrainedModel, state: dict[str, Tensor]) -> None:
        self._model = model
        state = {n: t for n, t in state.items() if n not in (model._keys_to_ignore_on_save or ())}
        weights = {name: t for name, t in state.items() if isinstance(t, QuantizedWeight)}
        floats = remove_tied_weights_from_state_dict(
            {n: _local(t) for n, t in state.items() if n not in weights}, model
        )
        self.names = [name for name in state if name in weights or name in floats]
        owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in weights}
        self._tied_to = _declared_ties(model, weights)
        self._unpacked = {
            self._tied_to.get(n, n) for n, m in owners.items() if _keeps_its_key(m, weights[n])
        }
        self._notes, self._conversions = _notes(model, weights, owners), conversions_of(model)
        self._obstacle = _obstacle(model, owners, self._conversions, floats) if weights else None
        if self._obstacle:
            self.leave_unconverted()
        self._schemes: dict[str, Scheme] = {}
        self._forms: dict[Form, list[str]] = {}
        # Known from the start, so that a folder which only opdeck opens has every weight as tiles.
        for form in filter(None, map(compact_parts.form_of, weights.values())):
            self._obstacle = self._obstacle or compact_parts.obstacle_of(form)

    def leave_unconverted(self) -> None:
        """Keeps the model's own tensor layout, as `save_original_format=False` does."""
        self._notes.has_original_format = False
        self._conversions = [c for c in self._conversions if not isinstance(c, WeightConverter)]

    def encode(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The file's tensors. Those that the checkpoint stores as one must be in the same call."""
        model, tied_to = self._model, self._tied_to
        weights = {name: t for name, t in state.items() if isinstance(t, QuantizedWeight)}
        floats = {name: t for name, t in state.items() if name not in weights}
        with overriding(model, _weight_conversions=self._conversions):
            tensors = revert_weight_conversion(model, floats)
            stored = revert_weight_conversion(model, dict(weights))
        for name in weights:
            self._note_form(name, weights[name])
        own_names = {id(weight): name for name, weight in weights.items()}
        renamings = [
            c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)
        ]
        for key, weight in stored.items():
            if (name := own_names.get(id(weight), key)) in weights:
                key = _loadable_key(model, renamings, key, name)
            if not isinstance(weight := as_weight(weight, weight.dtype), QuantizedWeight):
                tensors[key] = weight
                continue
            self._note_groups(weight)
            is_packed = tied_to.get(name, name) not in self._unpacked
            parts, scheme = compressed_tensors.write(
                weight, is_packed, as_tiles=bool(self._obstacle), is_expert=is_expert(key)
            )
            if name in tied_to:
                scales = ("{}_scale", "{}_zero_point") if "{}" in parts else ()
                parts = {part: tensor for part, tensor in parts.items() if part in scales}
            module, _, parameter = key.rpartition(".")
            tensors |= {f"{module}.{part.format(parameter)}": t for part, t in parts.items()}
            self._schemes[module] = self._schemes[name.rpartition(".")[0]] = scheme
            if "{}_offset" in parts:
                self._obstacle = self._obstacle or "free offsets"
        return tensors

    def quantization_config(self) -> QuantizationConfig | None:
        """Call it after all tensors are encoded. None if no weight was quantized."""
        schemes, obstacle = self._schemes, self._obstacle
        if not schemes:
            return None
        if len({scheme for name, scheme in schemes.items() if is_expert(name)}) > 1:
            obstacle = obstacle or "experts of several schemes"
        self._notes.compact = compact_parts.listed(self._forms)
        settings = describe(self._model, schemes, self._notes, obstacle)
        if rounds_per_token(self._model):
            settings[PER_TOKEN_KEY] = True
        return QuantizationConfig.of_checkpoint(settings)

    def _note_form(self, name: str, weight: QuantizedWeight) -> None:
        if form := compact_parts.form_of(weight):
            self._notes.version = COMPACT_VERSION
            self._obstacle = self._obstacle or compact_parts.obstacle_of(form)
            if not self._obstacle:
                self._forms.setdefault(form, []).append(without_prefix(self._model, name))

    def _note_groups(self, weight: QuantizedWeight) -> None:
        if weight.shape[-1] % weight.group_size:
            sizes = {*self._notes.ragged_group_sizes, weight.group_size}
            self._notes.ragged_group_sizes = sorted(sizes)


def _keeps_its_key(module: nn.Module, weight: QuantizedWeight) -> bool:
    """Whether the codes must be stored unpacked, under the key `weight`.

    transformers accesses `weight` to initialize embeddings, and so do models for their own linear
    subclasses. Unpacked codes take a byte each, which is too wasteful for an int4 linear layer.
    """
    is_subclass = nn.Linear in float_class(module).__mro__[1:]
    return isinstance(module, nn.Embedding) or (is_subclass and weight.bits == 8)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def _loadable_key(
    model: PreTrainedModel, renamings: list[WeightRenaming], reverted: str, own: str
) -> str:
    """The key under which the weight's parts will load back into the parameter `own`.

    A renaming that matches a weight's whole name does not apply to its parts.
    """
    for key in (reverted, own):
        loaded_as = rename_source_key(f"{key}_scale", renamings, [])[0]
        if without_prefix(model, loaded_as) == without_prefix(model, f"{own}_scale"):
            return key
    raise ValueError(f"cannot save {own}: transformers would load it under another name")


def _declared_ties(model: PreTrainedModel, weights: dict[str, QuantizedWeight]) -> dict[str, str]:
    """The ties that transformers restores on loading, and that the model still has."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    return {
        target: source
        for target, source in ties.items()
        if target in weights
        and source in weights
        and model.get_parameter(target) is model.get_parameter(source)
    }


def _obstacle(
    model: PreTrainedModel,
    owners: dict[str, nn.Module],
    conversions: list[WeightTransform],
    floats: dict[str, Tensor],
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
        if was_transposed(module) or is_transposed(module):
            return "transposed layers"
        is_stack = bool(converters) and ".experts." in name and hasattr(module, "has_gate")
        is_layer = isinstance(module, (nn.Linear, nn.Embedding)) and name.endswith(".weight")
        if not (is_stack or is_layer):
            return type(module).__name__
    return None


def _notes(
    model: PreTrainedModel, weights: dict[str, QuantizedWeight], owners: dict[str, nn.Module]
) -> Notes:
    unchanged = {n.rpartition(".")[0] for n, m in owners.items() if not is_adopted(m)}
    return Notes(
        parameters=sorted({"weight", *(name.rpartition(".")[2] for name in weights)}),
        unchanged_modules=sorted(without_prefix(model, name) for name in unchanged),
        has_precise_head=has_precise_head(model),
        dtype=str(model.dtype).removeprefix("torch."),
        buffer_dtypes={
            without_prefix(model, name): str(buffer.dtype).removeprefix("torch.")
            for name, buffer in model.named_buffers()
            if buffer.dtype in (torch.bfloat16, torch.float16)
        },
    )
