"""Replaces several files of a model's folder atomically.

No file system renames several files at once, and transformers' `transformers_weights` key would
switch neither the generation settings nor the tokenizer. So a save writes into a hidden work
folder, `.opdeck-draft-*`, while it holds the folder's lock::

    new/       the new files
    old/       hard links to the files that they replace
    current    a symbolic link to `old`, and later to `new`
    plan.json  the names concerned, for cleaning up after a kill

Each name that changes first becomes a link through `current`, which changes nothing for a reader.
One rename of `current` then switches them all, and plain files take the links' places. Shards need
no link: only an index leads to them, and a new shard never takes an old one's name.

Without symbolic links, a notice takes the place of `config.json` while the files are renamed one by
one. No model opens meanwhile, and whoever finds the notice after a kill completes the renames.

Windows neither replaces nor deletes a file that is in use. To find such files before anything
changes, each is first renamed to itself. Windows does rename a file that is only mapped, or that
was opened for sharing, as safetensors does. Such a file moves into `aside/`, until the next save.

New files get the permission bits of those that they replace. A file that is a symbolic link, as in
the hub's cache, is replaced as a link, and its target stays unchanged.
"""

import contextlib
import dataclasses
import filecmp
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from opdeck._migrations.single_file import FILE_NAME
from opdeck._utils.files import (
    atomic_write,
    locked,
    move,
    remove,
    require_replaceable,
    set_mode,
    sync_file,
    sync_folder,
)

from . import checksums
from .notes import is_saved_by_opdeck
from .weight_files import CONFIG, entry_files, files_in_use

_WORK = ".opdeck-draft"
_PLAN = "plan.json"


@dataclass
class Draft:
    """Files that are to take the place of a folder's."""

    path: Path
    obsolete: set[str] = field(default_factory=set)  # deleted, unless the draft has them too
    # The old and new shards. Only an index leads to them, so they need not change atomically.
    shards: set[str] = field(default_factory=set)


@dataclass
class _Plan:
    written: list[str]
    removed: list[str]
    shards: list[str]

    @property
    def changed(self) -> list[str]:
        return [*self.written, *self.removed]


@contextlib.contextmanager
def replacing_files(folder: Path) -> Iterator[Draft]:
    """Yields an empty draft, which is published if the block succeeds. It needs a `config.json`."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder) as has_lock:
        for left in _work_folders(folder):
            if has_lock or _has_notice(left):  # without a lock, its save may still be running
                _finish_or_roll_back(left)
        work = folder / f"{_WORK}-{os.urandom(4).hex()}"
        try:
            (work / "new").mkdir(parents=True)
            yield (draft := Draft(work / "new"))
            _publish(work, draft)
        finally:
            _finish_or_roll_back(work)


def holds_our_files(folder: Path) -> bool:
    """Whether transformers' own saving would leave files of opdeck's behind in it."""
    if (folder / FILE_NAME).exists() or _work_folders(folder):
        return True
    with contextlib.suppress(OSError, ValueError, AttributeError):
        config = json.loads((folder / CONFIG).read_bytes())
        return is_saved_by_opdeck(config.get("quantization_config"))
    return False


def _work_folders(folder: Path) -> list[Path]:
    """The work folders of saves that are running or were killed."""
    return sorted(folder.glob(f"{_WORK}*"))


def complete_interrupted_save(folder: Path) -> None:
    """Completes a save that was killed while its notice stood in for `config.json`."""
    for work in filter(_has_notice, _work_folders(folder)):
        with locked(folder):
            _finish_or_roll_back(work)


def _publish(work: Path, draft: Draft) -> None:
    folder, new = work.parent, draft.path
    names = sorted(path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file())
    written = [n for n in names if n not in draft.shards and not _is_the_same(new / n, folder / n)]
    removed = [name for name in sorted(draft.obsolete - set(names)) if (folder / name).is_file()]
    plan = _Plan(written, removed, sorted(draft.shards))
    _require_inside(work, plan)
    for name in (*plan.changed, *sorted(draft.shards - set(names))):
        require_replaceable(folder / name)
    with atomic_write(work / _PLAN) as path:
        path.write_text(json.dumps(dataclasses.asdict(plan)), encoding="utf-8")
    earlier = [folder / name for name in sorted({*draft.shards, *draft.obsolete})]
    for name in names:
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        sync_file(new / name)
        # safetensors makes its files private. The plan has the mode that the umask gives.
        templates = [target, *(earlier if name.endswith(".safetensors") else ()), work / _PLAN]
        set_mode(new / name, next(path for path in templates if path.is_file()).stat().st_mode)
    for name in sorted(draft.shards.intersection(names)):
        _add_shard(new / name, folder / name)
    for each in (new, work, folder):
        sync_folder(each)

    if not (_needs_one_rename(work, plan) and _try_to_move_in(work, plan)):
        if _start_at_old(work):
            _switch(work, sorted(plan.changed))
        else:
            _move_in_behind_a_notice(work, plan)
    sync_folder(folder)


def _is_the_same(new: Path, old: Path) -> bool:
    return old.is_file() and not old.is_symlink() and filecmp.cmp(new, old, shallow=False)


def _add_shard(new: Path, target: Path) -> None:
    """Moves a shard in. An identical one may already be there, and be in use by a reader."""
    try:
        move(new, target)
    except PermissionError:
        stamp = checksums.read(new)  # safetensors writes it in any order, so the bytes may differ
        if not (stamp and target.exists() and checksums.read(target) == stamp):
            raise
        checksums.verify(target)


def _needs_one_rename(work: Path, plan: _Plan) -> bool:
    """Whether `_move_in` is atomic by itself, because a reader sees only one of its steps."""
    folder = work.parent
    if len(plan.changed) <= 1:
        return True
    if any((folder / name).exists() for name in plan.written):
        return False
    is_first_save = not plan.removed and not (folder / CONFIG).exists()
    # transformers prefers a single file to an index, so one of their renames is the whole switch.
    entries = {*entry_files(work / "new"), *entry_files(folder)} - {FILE_NAME}
    return is_first_save or entries.issuperset(plan.changed)


def _try_to_move_in(work: Path, plan: _Plan) -> bool:
    """Returns False if a file is in use, after moving the new ones back. None replaced a file."""
    try:
        _move_in(work, plan)
    except PermissionError:
        for name in plan.written:
            if not (work / "new" / name).exists():
                move(work.parent / name, work / "new" / name)
        return False
    return True


def _move_in(work: Path, plan: _Plan) -> None:
    """Renames the files one by one.

    The configuration comes last, since no model opens without it.
    """
    folder, new, has_notice = work.parent, work / "new", _has_notice(work)
    names = [name for name in plan.changed if name != CONFIG]
    if has_notice:  # weights first: they are the likeliest to be in use, and step one can be undone
        names.sort(key=lambda name: not name.endswith(".safetensors"))
    for name in names:
        if name in plan.removed:
            _discard(work, name)
        elif (new / name).exists():
            try:
                move(new / name, folder / name)
            except PermissionError:
                if not has_notice or not (folder / name).exists():
                    raise
                _move_aside(work, name)
                move(new / name, folder / name)
    if CONFIG in plan.written or has_notice:
        move(new / CONFIG, folder / CONFIG)


def _discard(work: Path, name: str) -> None:
    try:
        remove(work.parent / name)
    except PermissionError:
        _move_aside(work, name)


def _move_aside(work: Path, name: str) -> None:
    (aside := work / "aside" / name).parent.mkdir(parents=True, exist_ok=True)
    move(work.parent / name, aside)


def _start_at_old(work: Path) -> bool:
    """Links `current` to `old`. False if links cannot be made or replaced, as on Windows."""
    try:
        (work / "current").symlink_to("old", target_is_directory=True)
        _point_current_at(work, "old")
    except (OSError, NotImplementedError):
        return False
    return True


def _point_current_at(work: Path, name: str) -> None:
    (work / "link").symlink_to(name, target_is_directory=True)
    (work / "link").replace(work / "current")


def _switch(work: Path, names: list[str]) -> None:
    """Turns each name into a link through `current`, and then points that at the new files."""
    folder, link = work.parent, work / "link"
    for name in names:
        (kept := work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).exists():
            _link_or_copy((folder / name).resolve(), kept)
    for each in (work / "old", work):
        sync_folder(each)
    for name in names:
        link.symlink_to(_through_current(work, name))
        link.replace(folder / name)
    sync_folder(folder)
    _point_current_at(work, "new")
    sync_folder(work)


def _link_or_copy(path: Path, kept: Path) -> None:
    try:
        os.link(path, kept)
    except OSError:
        shutil.copy2(path, kept)


def _through_current(work: Path, name: str) -> str:
    """The target of that name's link. It is relative, so that the folder can be moved."""
    start = (work.parent / name).parent.resolve()
    return os.path.relpath(work.resolve() / "current" / name, start)


def _notice(work: Path) -> bytes:
    return f"A save was interrupted. opdeck.load_model completes it from {work.name}.\n".encode()


def _move_in_behind_a_notice(work: Path, plan: _Plan) -> None:
    """`_move_in` with the folder disabled. If the first rename fails, the old model is restored."""
    folder, kept, notice = work.parent, work / CONFIG, work / "notice"

    def progress() -> list[bool]:
        return [(each / name).exists() for each in (folder, work / "new") for name in plan.changed]

    if (folder / CONFIG).exists():
        shutil.copyfile(folder / CONFIG, kept)
        sync_file(kept)
        set_mode(kept, (folder / CONFIG).stat().st_mode)
    notice.write_bytes(_notice(work))
    sync_file(notice)
    move(notice, folder / CONFIG)
    sync_folder(folder)
    at_the_start = progress()
    try:
        _move_in(work, plan)
    except PermissionError:
        if kept.exists() and progress() == at_the_start:
            move(kept, folder / CONFIG)
        raise


def _has_notice(work: Path) -> bool:
    config = work.parent / CONFIG
    return config.is_file() and config.read_bytes() == _notice(work)


def _read_plan(work: Path) -> _Plan:
    """Reads and validates the plan, since the folder may have been partly copied or downloaded."""
    try:
        plan = _Plan(**json.loads((work / _PLAN).read_bytes()))
        _require_inside(work, plan)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot clear up after the interrupted save in {work}: {error}") from None
    return plan


def _require_inside(work: Path, plan: _Plan) -> None:
    """Rejects names that leave the folder, since a linked subfolder may be another model's."""
    folder = work.parent.resolve()
    for name in (CONFIG, *plan.changed, *plan.shards):
        for start in (work.parent, work / "new", work / "current"):
            if not (start / name).parent.resolve().is_relative_to(folder):
                raise ValueError(f"{start / name} is outside {folder}, so it is not changed")


def _finish_or_roll_back(work: Path) -> None:
    """Completes a save that has taken effect, or rolls back one that has not. It is idempotent."""
    folder = work.parent
    if (work / _PLAN).exists():
        plan = _read_plan(work)
        if _has_notice(work):
            _complete(work, plan)
        for name in plan.changed:
            path, source = folder / name, work / "current" / name
            if not (path.is_symlink() and os.readlink(path) == _through_current(work, name)):
                continue
            if source.exists():
                source.replace(path)
            else:
                path.unlink()
        sync_folder(folder)
        # On Windows and macOS, two spellings are one file.
        needed = {name.lower() for name in files_in_use(folder)}
        try:
            for name in plan.shards:
                if name.lower() not in needed:
                    _discard(work, name)
        except PermissionError:
            return  # the model is whole, and the plan stays so that the next save can clean up
    shutil.rmtree(work, ignore_errors=True)


def _complete(work: Path, plan: _Plan) -> None:
    try:
        _move_in(work, plan)
    except PermissionError as error:
        raise PermissionError(
            error.errno,
            f"{error.strerror}. The new model is whole, and opdeck.load_model of {work.parent} "
            "completes its save once that file is free",
        ) from None
