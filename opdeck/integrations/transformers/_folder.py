"""Replaces the model in a folder, so that no mixture of two models ever opens."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opdeck.formats import FILE_NAME

_CONFIG, _DRAFT = "config.json", ".opdeck-draft"
_INTERRUPTED = "A save of this model was interrupted. Save it again.\n"


def needs_care(folder: Path) -> bool:
    """Whether files of ours are there, which transformers' own saving would leave."""
    if (folder / FILE_NAME).exists() or any(folder.glob(f"{_DRAFT}*")):
        return True
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return "opdeck" in (
            json.loads((folder / _CONFIG).read_bytes()).get("quantization_config") or {}
        )
    return False


@contextlib.contextmanager
def replacing_model(folder: Path, variant: str | None) -> Iterator[Path]:
    """An empty folder, whose files take the place of the model's once the block ends well."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder) as is_alone:
        for left in folder.glob(f"{_DRAFT}*") if is_alone else ():  # by a save that was killed
            shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder) as draft:
            yield Path(draft)
            _publish(Path(draft), folder, variant)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """The folder itself, where the system can: a lock file would stay in it."""
    with contextlib.ExitStack() as stack:
        is_locked = False
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            is_locked = True
        yield is_locked


def _publish(draft: Path, folder: Path, variant: str | None) -> None:
    new = sorted(draft.iterdir(), key=lambda path: path.name == _CONFIG)
    (marker := draft / ".interrupted").write_text(_INTERRUPTED)
    for path in new:
        own = folder / path.name
        path.chmod((own if own.is_file() else marker).stat().st_mode)  # safetensors sets 600
        with path.open("rb") as file:
            os.fsync(file.fileno())
    infix = re.escape(f".{variant}") if variant else ""
    weights = rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    first_release = rf"\.?{re.escape(FILE_NAME)}(\.\w+\.partial)?"
    names = {path.name for path in new}
    stale = [
        p
        for p in folder.iterdir()
        if re.fullmatch(f"{weights}|{first_release}", p.name) and p.name not in names
    ]
    changed = [
        path for path in new if path.suffix != ".json" or not _is_the_same(path, folder / path.name)
    ]
    if stale or len(changed) > 1:  # until the last rename, nothing can read the configuration
        marker.replace(folder / _CONFIG)
        changed = new
    for path in stale:
        path.unlink()
    for path in changed:
        path.replace(folder / path.name)


def _is_the_same(new: Path, old: Path) -> bool:
    return old.is_file() and old.read_bytes() == new.read_bytes()
