"""Compares a checkpoint's tensors with those that its model needs, before loading begins."""

import copy
import re
from collections.abc import Collection, Iterable

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
)

from opdeck.integrations.transformers.folders.finding import tensor_names
from opdeck.integrations.transformers.folders.names import without_prefix
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.quantization.formats.format import Format

from .report import is_harmless

_CODES = re.compile(
    r"\.(qweight|weight_packed|weight_tiles|weight_scale|weight_scale_inv|SCB|absmax)$"
)
_SCALES = ("_scale", "_zero_point")
_IN_A_BLOCK = re.compile(r"(^|\.)\d+(\.|$)")


class StoredTensors:
    """A checkpoint's tensors by their stored names, read only on demand."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files: dict[str, str] = {}
        for file in map(str, files):
            if file.endswith(".safetensors"):
                self._files |= dict.fromkeys(tensor_names(file), file)
            else:
                self._files |= dict.fromkeys(_unpickled(file), file)
        self.names = sorted(self._files, key=dot_natural_key)

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        """Opens each file once, since that reads all of its header."""
        tensors: dict[str, Tensor] = {}
        for file in {self._files[name] for name in names}:
            own = [name for name in names if self._files[name] == file]
            if file.endswith(".safetensors"):
                with safe_open(file, "pt") as opened:
                    tensors |= {name: opened.get_tensor(name).clone() for name in own}
            else:
                state = _unpickled(file)
                tensors |= {name: state[name].clone() for name in own}
        return tensors


def _unpickled(file: str) -> dict[str, Tensor]:
    return recent_transformers().modeling_utils.load_state_dict(file)


def refuse_codes(model: PreTrainedModel, files: list[str]) -> None:
    """Rejects quantized tensors in a checkpoint that is being loaded as a float one.

    It would otherwise lose its scales, or all of its weights.
    """
    own = {name.rpartition(".")[2] for name in model.state_dict()}
    # A pickle has no header, and would have to be read twice.
    for name in StoredTensors(f for f in files if str(f).endswith(".safetensors")).names:
        if (found := _CODES.search(name)) and found[1] not in own:
            raise ValueError(
                f"{model.config.name_or_path} holds the quantized tensor {name}, "
                "but its config.json has no quantization_config that opdeck reads. If a float "
                "model was saved over a quantized one, remove that one's files"
            )


class Inventory:
    """Matches each stored tensor to a parameter or buffer, in the same way as transformers will."""

    def __init__(
        self,
        model: PreTrainedModel,
        stored: StoredTensors,
        conversions: list[WeightTransform],
        format: Format,
    ) -> None:
        self._model, self._stored = model, stored
        self._wanted = model.state_dict()
        self._part_names = {part.format("weight") for part in format.PARTS} - {"weight"}
        self._supplied: set[str] = set()
        self._with_parts: set[str] = set()  # modules
        self.left_over: dict[str, str] = {}  # the stored name, by the name it would have here
        conversions = copy.deepcopy(conversions)  # they note what they have matched
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._targets = {
            pattern: each.target_patterns
            for each in self._converters
            for pattern in each.source_patterns
        }
        for name in stored.names:
            self._place(name)

    def _place(self, stored: str) -> None:
        prefix, wanted = self._model.base_model_prefix, self._wanted
        name, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, wanted)
        if name not in wanted and stored in wanted:
            name, pattern = stored, None
        if name not in wanted:
            self.left_over[name] = stored
            return
        is_tied = name in self._model.all_tied_weights_keys.values()
        is_tied = is_tied or name in self._model.all_tied_weights_keys
        if not (is_tied and stored.endswith(_SCALES)):  # a tied head has only its scales
            targets = self._targets.get(pattern, [""])
            self._supplied |= {name.replace(targets[0], target) for target in targets}
        if stored.rpartition(".")[2] in self._part_names:
            self._with_parts.add(name.rpartition(".")[0])

    def check_nothing_is_missing(self) -> None:
        """Only weights that the stored architecture lacks, such as a new head, may be missing."""
        model, supplied = self._model, set(self._supplied)
        ties = model.all_tied_weights_keys
        supplied |= {source for target, source in ties.items() if target in supplied}
        supplied |= {target for target, source in ties.items() if source in supplied}
        optional = model._keys_to_ignore_on_load_missing or ()
        missing = [
            name
            for name in self._wanted
            if name not in supplied
            and name not in (model._keys_to_ignore_on_save or ())
            and not any(re.search(pattern, name) for pattern in optional)
        ]
        if missing := _of_stored_architecture(model, missing):
            raise ValueError(f"it holds no tensor {missing[0]}, and lacks {len(missing)} in all")

    def take(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Reads those left-over tensors, and removes them from `left_over`."""
        stored = {name: self.left_over.pop(name) for name in list(names)}
        tensors = self._stored.read(stored.values())
        return {name: tensors[key] for name, key in stored.items()}

    def check_left_over(self, *, whole_blocks: bool) -> None:
        """Rejects a left-over tensor of a quantized layer, or with `whole_blocks` of any block.

        Modules that the model lacks altogether, such as another head, are for transformers to
        report.
        """
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        biases = {}
        for name, stored in list(self.left_over.items()):
            if is_harmless(name):
                del self.left_over[name]
                continue
            path, owner = self.owner_of(name)
            is_in_block = _IN_A_BLOCK.search(path) and not isinstance(owner, nn.ModuleList)
            is_ignored = any(re.search(pattern, name) for pattern in ignored)
            if path in self._with_parts or (whole_blocks and is_in_block and not is_ignored):
                if not name.endswith(".bias"):
                    raise _no_place_for(stored)
                biases[name] = stored
        for name, bias in self.take(biases).items():
            if bias.any():  # AutoGPTQ gives every layer a bias, of zeros where it had none
                raise _no_place_for(biases[name])

    def owner_of(self, name: str) -> tuple[str, nn.Module]:
        """The innermost module on a name's path, which may have or lack the base model's prefix."""
        model, found = self._model, []
        for each in (name, without_prefix(model, name), f"{model.base_model_prefix}.{name}"):
            module, path = model, list[str]()
            for step in each.split(".")[:-1]:
                if (child := module._modules.get(step)) is None:
                    break
                module, path = child, [*path, step]
            found.append((".".join(path), module))
        return max(found, key=lambda each: len(each[0]))


def _no_place_for(name: str) -> ValueError:
    return ValueError(f"opdeck does not apply its tensor {name}, which may change the result")


def _of_stored_architecture(model: PreTrainedModel, names: list[str]) -> list[str]:
    """Those of `names` that the class which saved the checkpoint has too."""
    architecture = (model.config.architectures or [""])[0]
    if not names or architecture == type(model).__name__:
        return names
    stored_class = getattr(recent_transformers(), architecture, None)
    if not stored_class or getattr(stored_class, "config_class", None) is not type(model.config):
        # Without the class, the most that can be said is that its blocks were all stored.
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        return [name for name in names if name.startswith(prefix) and _IN_A_BLOCK.search(name)]
    with torch.device("meta"):
        stored = stored_class._from_config(copy.deepcopy(model.config))
    its_own = {without_prefix(stored, name) for name in stored.state_dict()}
    return [name for name in names if without_prefix(model, name) in its_own]
