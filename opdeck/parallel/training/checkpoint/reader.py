"""Reads torch's files of a checkpoint, whichever system wrote them."""

import pickle
from pathlib import Path, PurePath

from torch.distributed.checkpoint import FileSystemReader, Metadata

from .folder import METADATA


class PortableReader(FileSystemReader):
    """torch pickles the folder's path in the metadata, and `WindowsPath` loads only on Windows."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / METADATA).open("rb") as file:
            self._metadata: Metadata = _Unpickler(file).load()

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        return self._metadata


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_path = module.partition(".")[0] == "pathlib"
        return PurePath if is_path else super().find_class(module, name)
