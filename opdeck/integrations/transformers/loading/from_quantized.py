"""Joins a quantized checkpoint's tensors into weights while transformers loads it."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightTransform

from opdeck.inject.injection import finish
from opdeck.inject.quantize.input_rounding import round_per_token
from opdeck.inject.quantize.quantizing import adopt_weights
from opdeck.integrations.transformers.config import QuantizationConfig
from opdeck.integrations.transformers.folders.limits import MAX_NEW_VALUES, check_empty_model
from opdeck.integrations.transformers.folders.names import without_prefix
from opdeck.integrations.transformers.folders.notes import (
    COMPACT_VERSION,
    PER_TOKEN_KEY,
    VERSION,
    Notes,
    is_saved_by_opdeck,
)
from opdeck.nn import QuantizedWeight
from opdeck.nn.layers import is_transposed
from opdeck.quantization.formats import compressed_tensors
from opdeck.quantization.formats.compact_parts import forms_in
from opdeck.quantization.formats.format import Parts, formats
from opdeck.quantization.weight import as_weight

from .activation_scales import divided, take_divisors
from .expected import Expected
from .inventory import Inventory, StoredTensors
from .loader import Loader
from .shards import LocalShards


class FromQuantized(Loader):
    """Loads a checkpoint in one of the formats of `quantization.formats`."""

    def _prepare(self, config: QuantizationConfig, files: list[str]) -> None:
        model, self._settings = self.model, config.stored or {}
        self._source = files[0] if len(files) == 1 else model.config.name_or_path
        try:
            self._notes = Notes.of(self._settings)
            if self._notes.version not in (VERSION, COMPACT_VERSION):
                raise ValueError(
                    f"it has format version {self._notes.version}, "
                    f"and this opdeck reads {VERSION} and {COMPACT_VERSION}"
                )
            self._forms = forms_in(self._notes.compact)
            self._settings = {**self._settings, **self._notes.hidden}
            if (method := self._settings.get("quant_method")) not in formats():
                raise ValueError(
                    f"it was quantized by {method}, and opdeck reads {', '.join(formats())}"
                )
            self.format = formats()[method]
            self.format.check(self._settings)
            check_empty_model(model, files)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{self._source}: {error}") from None
        self.shards = LocalShards(model, self._parallel)
        self.shards.verify(files)
        self._unchanged = {
            m
            for n, m in model.named_modules()
            if without_prefix(model, n) in self._notes.unchanged_modules
        }
        self.expected = Expected(model)
        self._originals: dict[int, WeightConverter] = {}
        self._transposed: set[str] = set()
        self._error: ValueError | None = None
        self._stored = StoredTensors(files) if files else None
        if self._stored and any(name.endswith(".g_idx") for name in self._stored.names):
            self._settings.setdefault("desc_act", True)  # AutoGPTQ's default
        self._divisors: dict[str, Tensor] = {}
        self._ignored = model._keys_to_ignore_on_load_unexpected
        self._new_values = 0

    def _leave_offloaded(self, modules: list[str]) -> None:
        if modules:
            raise ValueError(
                f"{self._source}: quantized weights cannot be offloaded, as {modules[0]!r} would be"
            )

    def takes(self, name: str) -> bool:
        """transformers asks this of a tensor whose shape differs from its parameter's.

        It is the only place to stop a failed load before transformers initializes the missing
        weights.
        """
        if self._error:
            raise self._error
        if name in self._transposed or name in self.shards:
            return True
        model, shape = self.model, self.expected.shape(name)
        if model.base_model is model or name != without_prefix(model, name):
            self._new_values += shape.numel()
        if self._new_values > MAX_NEW_VALUES:
            raise ValueError(
                f"{self._source}: {name} does not have the shape {list(shape)} "
                "that the configuration gives it"
            )
        return False

    def element_size(self, name: str, parameter: Tensor) -> float:
        """An upper estimate for device maps: the size of int8 with its scales."""
        return 1.125 if parameter.dim() > 1 else parameter.element_size()

    def conversions(self, stock: list[WeightTransform]) -> list[WeightTransform]:
        """The model's converters, extended to collect all of a weight's parts, and generic ones."""
        changed = []
        for each in stock:
            if not isinstance(each, WeightConverter):
                changed.append(each)
            elif self._notes.has_original_format:
                sources = [source.removesuffix("$") for source in each.source_patterns]
                is_for_weights = all(source.endswith(".weight") for source in sources)
                changed.append(self._joining(sources, each) if is_for_weights else each)
        names = dict.fromkeys([*self._notes.parameters, *self.shards.parameter_names])
        changed += [self._joining([rf"\.{name}"], None) for name in names]
        if self._stored is not None:
            try:
                self._check_inventory(Inventory(self.model, self._stored, changed, self.format))
            except ValueError as error:
                raise ValueError(f"{self._source}: {error}") from None
        return changed

    def _check_inventory(self, inventory: Inventory) -> None:
        inventory.check_nothing_is_missing()
        left_over = set(inventory.left_over)
        if self._settings["quant_method"] == "awq":
            self._divisors = take_divisors(inventory)
        # Our own folders have nothing from a quantizer elsewhere, and may have a user's tensors.
        inventory.check_left_over(whole_blocks=not is_saved_by_opdeck(self._settings))
        if handled := left_over - inventory.left_over.keys():
            patterns = {rf"^{re.escape(name)}$" for name in handled}
            self.model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), *patterns}

    def _joining(self, sources: list[str], original: WeightConverter | None) -> WeightConverter:
        """A converter that assembles weights from their parts, and then applies `original`."""
        patterns = {}
        for index, source in enumerate(sources):
            stem, _, name = source.rpartition(".")
            for part in {"{}", *self.format.PARTS}:
                patterns[f"{stem}.{part.format(name)}$"] = index, part
        join = _Join(self, patterns, original)
        if original is None:
            return WeightConverter(list(patterns), f".{name}", [join])
        converter = WeightConverter(
            list(patterns), original._original_target_patterns.copy(), [join]
        )
        for scope in ("scope_prefix", "base_model_prefix"):
            if hasattr(original, scope):
                setattr(converter, scope, getattr(original, scope))
        self._originals[id(converter)] = original
        return converter

    def converts_itself(self, converter: WeightTransform) -> bool:
        return any(isinstance(op, _Join) for op in getattr(converter, "operations", ()))

    def read(self, name: str, parts: Parts, *, is_own: bool) -> Tensor | None:
        """The tensor of these parts, or None for a tied head, which stores only its scales.

        `is_own` means that no converter rearranges it, so that only this rank's shard need be read.
        """
        given = parts.get("{}")
        if given is not None and given.is_floating_point() and given.dtype.itemsize != 1:
            if others := sorted(part.format("weight") for part in parts if part != "{}"):
                raise ValueError(f"it is in float, and also has a {others[0]}")
            return given
        if parts.keys() <= {"{}_scale", "{}_zero_point"} and self._is_tied(name):
            return None
        if (
            len(parts) == 1
            and given is not None
            and not self.model.get_parameter_or_buffer(name).is_floating_point()
        ):
            return given
        settings = self._settings
        if form := self._forms.get(without_prefix(self.model, name)):
            settings = compressed_tensors.with_form(settings, form)
        if is_own and self.format is compressed_tensors:
            if name.endswith(".weight"):
                settings = compressed_tensors.settings_of(name.removesuffix(".weight"), settings)
            if name in self.shards:
                return self.shards.read(name, parts, settings)
        return self.format.read(parts, settings)

    def with_activation_scales(self, name: str, weight: Tensor) -> Tensor:
        return divided(weight, self._divisors.pop(name)) if name in self._divisors else weight

    def _is_tied(self, name: str) -> bool:
        ties = self.model.all_tied_weights_keys
        return name in ties or name in ties.values()

    def placed(self, name: str, value: Tensor) -> Tensor:
        """The value in the dtype that the parameter should have."""
        if not isinstance(value, QuantizedWeight):
            return value.to(self.expected.dtype(name)) if value.is_floating_point() else value
        if is_transposed(self.model.get_submodule(name.rpartition(".")[0])):
            self._transposed.add(name)
        return as_weight(value, self.expected.dtype(name))

    def fail(self, name: str, error: Exception) -> None:
        """Keeps the error, which transformers would report only as a failed conversion."""
        self._error = self._error or ValueError(
            f"{self._source}: {name} is damaged or unsupported: {error}"
        )

    def _inject(self) -> None:
        if self._error:
            raise self._error
        model, notes = self.model, self._notes
        if self._divisors:
            raise ValueError(
                f"{self._source}: opdeck cannot apply AWQ's act.scales to {min(self._divisors)}"
            )
        model._keys_to_ignore_on_load_unexpected = self._ignored
        used = getattr(model, "_weight_conversions", None) or []
        stock = [each for each in used if not self.converts_itself(each)]
        originals = [self._originals[id(each)] for each in used if id(each) in self._originals]
        model._weight_conversions = (
            stock + originals if notes.has_original_format and notes.is_from_files else None
        )
        if str(model.config.dtype) == f"torch.{notes.dtype}":
            for name, buffer in model.named_buffers():
                if kind := notes.buffer_dtypes.get(without_prefix(model, name)):
                    buffer.data = buffer.to(getattr(torch, kind))
        adopt_weights(model, self._unchanged)
        self.expected.check_shapes(self._source)
        # A model that opdeck saved computes as it did then.
        is_foreign = not is_saved_by_opdeck(self._settings)
        finish(model, precise_head=notes.has_precise_head, per_token=is_foreign)
        if self._settings.get(PER_TOKEN_KEY):
            for part in model.modules():  # an encoder may have been quantized on its own
                if isinstance(part, PreTrainedModel):
                    round_per_token(part)


class _Join(ConversionOps):
    """Assembles weights from their parts, and passes them to the model's own converter, if any."""

    supports_many_to_many = True

    def __init__(
        self,
        loader: FromQuantized,
        patterns: dict[str, tuple[int, str]],
        original: WeightConverter | None,
    ) -> None:
        self._loader, self._patterns, self._original = loader, patterns, original

    def __deepcopy__(self, memo: dict[int, object]) -> "_Join":
        return self  # it is copied for each tensor, and keeps nothing

    def convert(
        self, input_dict: dict[str, list[Tensor]], full_layer_name: str, **kwargs: Any
    ) -> dict[str, Tensor]:
        try:
            weights = self._read(input_dict, full_layer_name)
            if self._original is None:
                return self._place(weights[0][0], full_layer_name)
            return self._rearrange(weights, self._original, full_layer_name, kwargs)
        except (ValueError, LookupError, TypeError, RuntimeError) as error:
            self._loader.fail(full_layer_name, error)
            return {full_layer_name: torch.empty(0)}  # its shape brings transformers to `takes`

    def _read(self, given: dict[str, list[Tensor]], name: str) -> dict[int, list[Tensor | None]]:
        """For each of the converter's sources, its weights: one, or one for each expert."""
        loader, is_own = self._loader, self._original is None
        by_source: dict[int, dict[str, list[Tensor]]] = {}
        for pattern, tensors in given.items():
            index, part = self._patterns[pattern]
            by_source.setdefault(index, {})[part] = tensors
        weights = {}
        for index, by_part in by_source.items():
            by_weight = zip(*by_part.values(), strict=True)
            parts = [dict(zip(by_part, tensors, strict=True)) for tensors in by_weight]
            own = loader.shards.own_experts(name, parts)
            weights[index] = [loader.read(name, each, is_own=is_own) for each in own]
        return weights

    def _place(self, weight: Tensor | None, name: str) -> dict[str, Tensor]:
        if weight is None:
            return {}
        loader = self._loader
        weight = loader.with_activation_scales(name, weight)
        return {name: loader.placed(name, loader.shards.shard(name, weight))}

    def _rearrange(
        self,
        weights: dict[int, list[Tensor | None]],
        original: WeightConverter,
        name: str,
        kwargs: dict[str, Any],
    ) -> dict[str, Tensor]:
        loader = self._loader
        values: dict[str, Any] = {
            original.source_patterns[index]: each for index, each in weights.items()
        }
        patterns = {
            "source_patterns": original.source_patterns,
            "target_patterns": original.target_patterns,
        }
        for operation in original.operations:
            values = operation.convert(values, full_layer_name=name, **kwargs | patterns)
        dtype = loader.expected.dtype(name)
        firsts = {key: each[0] if isinstance(each, list) else each for key, each in values.items()}
        firsts = {key: loader.shards.shard(key, value) for key, value in firsts.items()}
        results = {
            k: as_weight(v, dtype) if isinstance(v, QuantizedWeight) else v.to(dtype)
            for k, v in firsts.items()
        }
        had_codes = any(isinstance(w, QuantizedWeight) for each in weights.values() for w in each)
        if had_codes and not all(isinstance(v, QuantizedWeight) for v in results.values()):
            warnings.warn(
                "some quantized weights load as floats, since transformers rearranges them",
                stacklevel=1,
            )
        return results
