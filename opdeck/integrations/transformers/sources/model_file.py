"""The interface that a file format implements for `load_model` to open it."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from opdeck.integrations.transformers.folders.notes import Notes

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


class Deferred:
    """A tensor that is read when `from_pretrained` comes to it, as one of safetensors' is."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, whole: EllipsisType) -> Tensor:
        return self._read()


class ModelFile(abc.ABC):
    """A model in one file that `from_pretrained` cannot read. Every error names the file."""

    # Whether opdeck quantized it, in which case `quantize` and `exclude` can change nothing.
    is_opdecks: ClassVar[bool] = False

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @abc.abstractmethod
    def find_named(cls, source: str) -> Path | None:
        """The file, if `source` names one in this format, on the disk or on the hub."""

    @classmethod
    def find_inside(cls, source: str) -> Path | None:
        """The file that a folder or a hub model stands for, if it is in this format."""
        return None

    @abc.abstractmethod
    def read_config(self) -> "PreTrainedConfig":
        """A new configuration on each call, with `architectures` set."""

    @abc.abstractmethod
    def read_tensors(self, model: "PreTrainedModel") -> Mapping[str, Tensor | Deferred]:
        """Plain tensors and `QuantizedWeight` objects, by their names in the empty `model`.

        They may be `Deferred` only if `read_notes` returns None.
        """

    def read_notes(self, config: "PreTrainedConfig") -> Notes | None:
        """How the quantized weights are to be loaded, or None if all tensors are floats."""
        return Notes()

    def set_generation_config(self, model: "PreTrainedModel") -> None:  # noqa: B027
        """Applies the file's generation settings to the loaded model."""


class SelfContainedFile(ModelFile):
    """A file that also holds the tokenizer. For any other, it lies in the same folder."""

    @abc.abstractmethod
    def load_tokenizer(self) -> "PreTrainedTokenizerBase": ...


def two_models(source: str, first: Path, second: str) -> ValueError:
    return ValueError(
        f"{source} holds two models, in {first.name} and in {second}. Remove the one that you do "
        f"not want, or open the first by its path, {first}"
    )
