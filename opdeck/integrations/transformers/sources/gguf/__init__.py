"""A GGUF file as a transformers model and tokenizer."""

import copy
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from opdeck._utils.imports import require
from opdeck.inject.families.registry import GGUF_ARCHITECTURES
from opdeck.integrations.transformers.folders.finding import find_file
from opdeck.integrations.transformers.folders.notes import Notes
from opdeck.integrations.transformers.folders.weight_files import CONFIG
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.integrations.transformers.sources.model_file import Deferred, SelfContainedFile
from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.header import has_magic_bytes
from opdeck.quantization.formats.gguf.parts import is_gguf_name, part_names
from opdeck.quantization.formats.gguf.sampling import read_sampling
from opdeck.quantization.formats.gguf.settings.part import Reading

from .settings import read_file
from .tensors import tensor_readers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_PROGRESS_DELAY = 0.5  # seconds


class GgufModel(SelfContainedFile):
    """A GGUF file. Its model and its tokenizer are validated separately, when they are read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = GgufFile(path, GGUF_ARCHITECTURES)

    @classmethod
    def find_named(cls, source: str) -> Path | None:
        """On the hub, the name is `owner/model/name.gguf`."""
        path = Path(source)
        has_suffix = is_gguf_name(path)
        if path.is_file():
            return path if has_suffix or has_magic_bytes(path) else None
        if path.is_dir() or not has_suffix:
            return None
        on_hub = not path.parent.exists() and re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", source)
        if on_hub and (found := find_file(*on_hub.groups())):
            for name in part_names(on_hub[2]):
                if name != on_hub[2] and not find_file(on_hub[1], name):
                    break  # opening it names the part that is missing
            return found
        raise FileNotFoundError(f"there is no file {source}")

    @classmethod
    def find_inside(cls, source: str) -> Path | None:
        """The one model in a folder that has no `config.json`."""
        folder = Path(source)
        if (folder / CONFIG).exists():
            return None
        files = sorted(file for file in folder.glob("*") if is_gguf_name(file) and file.is_file())
        models = {part_names(file.name)[0]: file for file in reversed(files)}
        if len(models) > 1:
            names = sorted(file.name for file in models.values())
            raise ValueError(f"{source} holds {', '.join(names)}: name one")
        return files[0] if files else None

    @functools.cached_property
    def _reading(self) -> Reading:
        with self._file.naming_errors():
            return read_file(self._file)

    def read_config(self) -> "PreTrainedConfig":
        settings = self._reading.settings  # a bad file is refused before transformers is imported
        transformers = recent_transformers()
        config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        return config

    def read_tensors(self, model: "PreTrainedModel") -> Mapping[str, Tensor | Deferred]:
        """A float file is read lazily, so each tensor is quantized, sharded or cast as it comes."""
        naming_errors = self._file.naming_errors
        with naming_errors():
            readers = tensor_readers(self._file, model, self._reading.consumed)
        if not self._file.is_quantized:
            return {name: Deferred(naming_errors()(read)) for name, read in readers.items()}
        bar = recent_transformers().logging.tqdm(
            desc=f"Reading {self.path.name}",
            total=sum(tensor.nbytes for tensor in self._file.tensors.values()),
            unit="B",
            unit_scale=True,
            delay=_PROGRESS_DELAY,
            disable=None,  # unless stderr is a terminal
            leave=False,
        )
        with bar, self._file.reporting_to(bar.update), naming_errors():
            return {name: read() for name, read in readers.items()}

    def read_notes(self, config: "PreTrainedConfig") -> Notes | None:
        parameters = ["weight", "gate_up_proj", "down_proj"]  # the last two are stacks of experts
        return Notes(parameters=parameters) if self._file.is_quantized else None

    def set_generation_config(self, model: "PreTrainedModel") -> None:
        if not model.can_generate():
            return
        model.generation_config.update(**read_sampling(self._file.metadata))
        if suppressed := self._file.vocabulary.suppressed_ids:
            model.generation_config.suppress_tokens = suppressed

    def load_tokenizer(self) -> "PreTrainedTokenizerBase":
        require("tokenizers", "gguf")
        from .tokenizer import load_tokenizer

        return load_tokenizer(self._file)
