"""Rejects a load that would mix the files of two saves.

A load takes no lock. Instead the ids in the files must agree, and no file may have been replaced by
the time that the load ends.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from . import checksums
from .checksums import CONFIG_ID, NO_ID, SAVE_ID
from .notes import ID_KEY
from .replacing import complete_interrupted_save
from .weight_files import CONFIG, GENERATION_CONFIG, entry_files


class OneSave:
    """Checks the files that transformers is about to load, and the settings that it has read."""

    def __init__(self, files: Sequence[str], settings: Mapping[str, object] | None) -> None:
        paths = [Path(file) for file in files if file.endswith(".safetensors")]
        self._watch = _Watch(paths[0].parent, paths) if paths else None
        stamps = {path: found for path in paths if (found := checksums.read(path))}
        wanted = (settings or {}).get(ID_KEY)
        for path, stamp in stamps.items():
            first = next(iter(stamps))
            if stamp.get(SAVE_ID) != stamps[first].get(SAVE_ID):
                raise ValueError(f"{first} and {path.name} come from two different saves")
            if wanted and stamp.get(CONFIG_ID, NO_ID) not in (NO_ID, wanted):
                raise ValueError(
                    f"{path} and the configuration come from two different saves. If the folder "
                    "has just been saved again, load it again. If they do belong together, remove "
                    f"{ID_KEY} from the configuration's quantization_config"
                )

    def require_unchanged(self) -> None:
        """Call it at the end of the load, since transformers opens the files after the check."""
        if self._watch is not None:
            self._watch.require_unchanged()


@contextlib.contextmanager
def reading_one_save(source: str) -> Iterator[None]:
    """Raises if a save replaces the folder's model during the block, whatever else went wrong."""
    if not (folder := Path(source)).is_dir():
        yield
        return
    complete_interrupted_save(folder)
    watch = _Watch(folder)
    try:
        yield
    except Exception:
        watch.require_unchanged()
        raise
    watch.require_unchanged()


class _Watch:
    """Detects that one of a folder's files has been replaced since it was created."""

    def __init__(self, folder: Path, files: Sequence[Path] = ()) -> None:
        self._folder = folder
        paths = [folder / name for name in (*entry_files(folder), CONFIG, GENERATION_CONFIG)]
        # One that is missing may yet be downloaded.
        self._states = {path: state for path in (*paths, *files) if (state := _state(path))}

    def require_unchanged(self) -> None:
        for path, state in self._states.items():
            if _state(path) != state:
                raise ValueError(
                    f"a save replaced {path.name} while {self._folder} was loading: load it again"
                )


def _state(path: Path) -> object:
    """A value that changes when the file does, or None if the file is missing.

    Configurations are compared by their contents, since several ranks may write the same one again.
    """
    try:
        if path.name in (CONFIG, GENERATION_CONFIG):
            return path.read_bytes()
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
