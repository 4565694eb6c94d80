"""A checkpoint folder: its numbered saves, their checksums, and the removal of old ones.

A save is written as `save-N.partial`, and renamed to `save-N` once every rank's files are on disk.
A later save deletes only opdeck's own files from it, and never follows a link. Files that are open
on Windows are left for the save after that.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from opdeck._utils.files import atomic_write, crc32_of_the_rest, is_link, move, remove, sync_folder

MANIFEST, METADATA, CHECKSUMS = "opdeck.pt", ".metadata", "checksums.json"
_FOLDER = re.compile(r"save-([0-9]+)(\.partial)?")
_OWN_FILE = re.compile(
    r"__\d+_\d+\.distcp|rank-\d+\.bin|\.metadata(\.tmp)?"
    r"|\.?(opdeck\.pt|checksums\.json)(\.\w+\.partial)?"
)


def rank_file(rank: int) -> str:
    return f"rank-{rank}.bin"


def newest(root: Path) -> Path | None:
    saves = [path for path in _folders(root, "") if _own_files(path)]
    return saves[-1] if saves else None


def begin(root: Path) -> Path:
    """The folder for the next save. The caller holds the lock."""
    for left in _folders(root, ".partial"):  # left by a save that was killed
        _remove(left)
    number = max(map(_number, root.glob("save-*")), default=0) + 1
    draft = root / f"save-{number}.partial"
    draft.mkdir()
    return draft


def publish(draft: Path, checksums: dict[str, str]) -> Path:
    with atomic_write(draft / CHECKSUMS) as file:
        file.write_text(json.dumps(checksums, indent=2, sort_keys=True), encoding="utf-8")
    sync_folder(draft)
    path = draft.with_suffix("")
    move(draft, path)
    sync_folder(path.parent)
    for older in _folders(path.parent, ""):
        if older != path and (older / MANIFEST).exists():
            _remove(older)
    return path


def checksums_of(paths: Iterable[Path]) -> dict[str, str]:
    checksums = {}
    for path in paths:
        with path.open("rb") as file:
            checksums[path.name] = crc32_of_the_rest(file)
    return checksums


def verify(path: Path, rank: int, ranks: int) -> None:
    """Verifies the checksums of this rank's part of the files."""
    stored = json.loads((path / CHECKSUMS).read_bytes())
    for name, checksum in checksums_of(path / n for n in sorted(stored)[rank::ranks]).items():
        if checksum != stored[name]:
            raise ValueError(f"{name} fails its checksum")


def _number(path: Path) -> int:
    match = _FOLDER.fullmatch(path.name)
    return int(match[1]) if match else 0


def _folders(root: Path, suffix: str) -> list[Path]:
    """The saves whose names have that suffix, oldest first."""
    found = (path for path in root.glob("save-*") if _FOLDER.fullmatch(path.name))
    return sorted((path for path in found if path.suffix == suffix and path.is_dir()), key=_number)


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name)]


def _remove(folder: Path) -> None:
    """Deletes opdeck's files, and the folder if that empties it.

    The manifest goes last, since it marks the folder as a save.
    """
    if is_link(folder):  # to another run's checkpoint, from which this one was started
        return
    with contextlib.suppress(PermissionError):  # a file that is in use is left to the next save
        for path in sorted(_own_files(folder), key=lambda path: path.name == MANIFEST):
            remove(path)
    with contextlib.suppress(OSError):
        folder.rmdir()
