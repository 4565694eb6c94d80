"""`opdeck.safetensors`, the single file in which opdeck's first release saved a model.

Saving the loaded model converts it. A folder that also holds other weights is rejected as
ambiguous, but the file still opens by its own path.
"""

import copy
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck._migrations.single_file import FILE_NAME, SavedModel
from opdeck._utils.imports import require
from opdeck.integrations.transformers.folders.finding import find_file
from opdeck.integrations.transformers.folders.notes import Notes
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.nn.layers import matrices, matrix_names

from .model_file import ModelFile, two_models

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_OTHER_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


class Version1File(ModelFile):
    is_opdecks = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._saved = SavedModel(path)
        self._manifest = self._saved.manifest

    @classmethod
    def find_named(cls, source: str) -> Path | None:
        path = Path(source)
        return path if path.name == FILE_NAME and path.is_file() else None

    @classmethod
    def find_inside(cls, source: str) -> Path | None:
        if path := find_file(source, FILE_NAME):
            has_file = require("transformers.utils.hub", "transformers").has_file
            for name in _OTHER_WEIGHTS:
                if has_file(source, name):
                    raise two_models(source, path, name)
        return path

    def read_config(self) -> "PreTrainedConfig":
        saved = copy.deepcopy(self._manifest["config"])
        config = recent_transformers().CONFIG_MAPPING[saved["model_type"]].from_dict(saved)
        config.architectures = [self._manifest["class"]]
        config.dtype = getattr(torch, self._manifest["dtype"])
        return config

    def read_tensors(self, model: "PreTrainedModel") -> dict[str, Tensor]:
        layers = {n: m for n, m in model.named_modules() if matrix_names(m) == ("weight",)}
        return self._saved.state({n: matrices(m)["weight"].shape for n, m in layers.items()})

    def read_notes(self, config: "PreTrainedConfig") -> Notes:
        stored_class = getattr(recent_transformers(), self._manifest["class"], None)
        prefix = f"{getattr(stored_class, 'base_model_prefix', 'model')}."
        rounded = self._manifest["buffer_dtypes"].items()
        buffer_dtypes = {name.removeprefix(prefix): dtype for name, dtype in rounded}
        return Notes(dtype=self._manifest["dtype"], buffer_dtypes=buffer_dtypes)

    def set_generation_config(self, model: "PreTrainedModel") -> None:
        if settings := self._manifest["generation_config"]:
            model.generation_config = recent_transformers().GenerationConfig.from_dict(settings)
