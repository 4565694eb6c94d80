"""What a folder, a hub name or a file holds: its kind of weights, configuration and tokenizer."""

import copy
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from opdeck._migrations.single_file import FILE_NAME, SavedModel
from opdeck._utils.optional import require
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.integrations.transformers.saving.replacing import complete_interrupted_save
from opdeck.quantization.formats.gguf.file import GgufFile

from .files import find_file, find_gguf
from .stored_settings import check_config_file

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def load_tokenizer(source: str | os.PathLike[str]) -> "PreTrainedTokenizerBase":
    """The tokenizer of whatever `load_model` opens. A GGUF file's gives llama.cpp's ids."""
    return Source(source).load_tokenizer()


class Source:
    """It reads a GGUF file's header once, and only when it is needed."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        path = Path(name)
        self._names_version_1 = path.name == FILE_NAME and path.is_file()
        # The folder or hub name that has the model's other files.
        self.home = str(path.parent) if self._names_version_1 else self.name

    @functools.cached_property
    def gguf(self) -> GgufFile | None:
        path = None if self._names_version_1 else find_gguf(self.name)
        return GgufFile(path) if path else None

    @functools.cached_property
    def file(self) -> GgufFile | SavedModel | None:
        """The file of weights, if transformers cannot read it."""
        complete_interrupted_save(Path(self.name))
        if self._names_version_1:
            return SavedModel(Path(self.name))
        if self.gguf and not Path(self.name).is_dir():
            return self.gguf
        if (version_1 := find_file(self.name, FILE_NAME)) is None:
            return self.gguf
        if other := (self.gguf.path.name if self.gguf else self._other_weights()):
            raise ValueError(
                f"{self.name} holds two models, in {FILE_NAME} and in {other}. Remove the one that "
                f"you do not want, or open the first by its path, {version_1}"
            )
        return SavedModel(version_1)

    def read_config(self) -> "PreTrainedConfig":
        """A new one each time, as loading changes it."""
        if isinstance(file := self.file, GgufFile):
            settings = file.settings  # a bad file is refused before transformers is imported
            transformers = recent_transformers()
            config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
            config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        elif file is not None:
            saved = copy.deepcopy(file.manifest["config"])
            config = recent_transformers().CONFIG_MAPPING[saved["model_type"]].from_dict(saved)
            config.architectures = [file.manifest["class"]]
            config.dtype = getattr(torch, file.manifest["dtype"])
        else:
            check_config_file(self.name)
            config = recent_transformers().AutoConfig.from_pretrained(self.name)
        return config

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        if self.gguf:
            arguments = self.gguf.tokenizer_arguments()
            return _tokenizer_class(unnamed=self.gguf.stated_architecture == "qwen2")(**arguments)
        transformers = require("transformers", "transformers")
        auto = require("transformers.models.auto.tokenization_auto", "transformers")
        # AutoTokenizer would put Qwen2's own rules in the place of the saved ones.
        named = auto.get_tokenizer_config(self.home).get("tokenizer_class")
        if named in ("", "TokenizersBackend"):
            return _tokenizer_class(unnamed=not named).from_pretrained(self.home)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.home)
        # Where it finds no files, transformers makes a tokenizer with no vocabulary.
        own = list(getattr(tokenizer, "vocab_files_names", {}).values())
        names = ["tokenizer.json", *own, "tokenizer.model", "tekken.json"]
        if own and not any(find_file(self.home, name) for name in names):
            raise FileNotFoundError(f"{self.home} holds no tokenizer")
        return tokenizer

    def _other_weights(self) -> str | None:
        has_file = require("transformers.utils.hub", "transformers").has_file
        return next((name for name in _WEIGHTS if has_file(self.name, name)), None)


def _tokenizer_class(*, unnamed: bool) -> "type[PreTrainedTokenizerBase]":
    transformers = recent_transformers()
    from .unnamed_tokenizer import UnnamedTokenizer

    return UnnamedTokenizer if unnamed else transformers.PreTrainedTokenizerFast
