"""What a folder, a hub name or a file holds: its kind of weights, configuration and tokenizer."""

import dataclasses
import functools
import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from opdeck._utils.imports import import_submodules, require
from opdeck.integrations.transformers.folders.finding import find_file, require_readable_config
from opdeck.integrations.transformers.folders.limits import check_config_file
from opdeck.integrations.transformers.folders.quantize_config import with_quantize_config
from opdeck.integrations.transformers.folders.replacing import complete_interrupted_save
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.quantization.formats import compressed_tensors
from opdeck.quantization.formats.format import Settings

from .model_file import ModelFile, SelfContainedFile, two_models

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

File = TypeVar("File", bound=ModelFile)


@functools.cache
def file_formats() -> list[type[ModelFile]]:
    """The `ModelFile` classes that the modules of this package define."""
    formats = []
    for module in import_submodules(__package__):
        for _, kind in inspect.getmembers(module, inspect.isclass):
            is_own = kind.__module__ == module.__name__
            if is_own and issubclass(kind, ModelFile) and not inspect.isabstract(kind):
                formats.append(kind)
    return formats


class Source:
    """A folder, hub name or file. A file's header is read once, when it is first needed."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)

    @functools.cached_property
    def home(self) -> str:
        """The folder, hub name or file that has the tokenizer and the model's other files."""
        if self._named is None or issubclass(self._named[0], SelfContainedFile):
            return self.name
        return str(self._named[1].parent)

    @functools.cached_property
    def file(self) -> ModelFile | None:
        """The file of weights, if transformers cannot read it."""
        complete_interrupted_save(Path(self.name))
        if (found := self._find(ModelFile)) is None:  # type: ignore[type-abstract]
            return None
        kind, path = found
        return self.self_contained_file if issubclass(kind, SelfContainedFile) else kind(path)

    @functools.cached_property
    def self_contained_file(self) -> SelfContainedFile | None:
        found = self._find(SelfContainedFile)  # type: ignore[type-abstract]
        return found[0](found[1]) if found else None

    def read_config(self) -> "PreTrainedConfig":
        """A new configuration on each call, since loading modifies it."""
        if self.file:
            return self.file.read_config()
        transformers = recent_transformers()
        require_readable_config(self.name)
        check_config_file(self.name)
        return transformers.AutoConfig.from_pretrained(self.name)

    def take_settings(self, config: "PreTrainedConfig") -> Settings | None:
        """The quantization settings, or None for a float model. It removes them from `config`."""
        if self.file:
            if (notes := self.file.read_notes(config)) is None:
                return None
            notes = dataclasses.replace(notes, has_original_format=False, is_from_files=False)
            return notes.added_to({"quant_method": compressed_tensors.METHOD})
        settings = with_quantize_config(self.name, getattr(config, "quantization_config", None))
        if settings is None:
            return None
        for each in (config, config.get_text_config(decoder=True)):
            if hasattr(each, "quantization_config"):
                del each.quantization_config
        is_only_a_request = settings.get("quant_method") == "opdeck"
        return None if is_only_a_request else settings

    def is_quantized(self) -> bool:
        return self.take_settings(self.read_config()) is not None

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        if self.self_contained_file:
            return self.self_contained_file.load_tokenizer()
        transformers = require("transformers", "transformers")
        auto = require("transformers.models.auto.tokenization_auto", "transformers")
        # AutoTokenizer would put Qwen2's own rules in the place of the saved ones.
        named = auto.get_tokenizer_config(self.home).get("tokenizer_class")
        if named == "TokenizersBackend":
            return recent_transformers().PreTrainedTokenizerFast.from_pretrained(self.home)
        if named == "":
            recent_transformers()
            from opdeck.integrations.transformers.unnamed_tokenizer import UnnamedTokenizer

            return UnnamedTokenizer.from_pretrained(self.home)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.home)
        # Where it finds no files, transformers makes a tokenizer with no vocabulary.
        own = list(getattr(tokenizer, "vocab_files_names", {}).values())
        names = ["tokenizer.json", *own, "tokenizer.model", "tekken.json"]
        if own and not any(find_file(self.home, name) for name in names):
            raise FileNotFoundError(f"{self.home} holds no tokenizer")
        return tokenizer

    @functools.cached_property
    def _named(self) -> tuple[type[ModelFile], Path] | None:
        for kind in file_formats():
            if path := kind.find_named(self.name):
                return kind, path
        if Path(self.name).is_file():
            raise ValueError(f"{self.name} is in no format that opdeck reads, such as GGUF")
        is_path = os.path.isabs(self.name) or self.name.startswith((".", "~"))
        if is_path and not os.path.exists(self.name):  # the hub would only call the name invalid
            raise FileNotFoundError(f"there is no folder or file {self.name}")
        return None

    def _find(self, base: type[File]) -> tuple[type[File], Path] | None:
        if self._named is not None:
            kind, named = self._named
            return (kind, named) if issubclass(kind, base) else None
        kinds = [kind for kind in file_formats() if issubclass(kind, base)]
        found = [(kind, path) for kind in kinds if (path := kind.find_inside(self.name))]
        if len(found) > 1:
            (_, first), (_, second), *_ = sorted(found, key=lambda each: not each[0].is_opdecks)
            raise two_models(self.name, first, second.name)
        return found[0] if found else None
