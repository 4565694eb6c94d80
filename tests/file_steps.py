"""Stops a save before each of its changes to the file system, or refuses them as Windows does."""

import contextlib
import errno
import os
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from opdeck._utils import files

ON_WINDOWS = sys.platform == "win32"
needs_modes = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no permission bits")

_EVENTS = {"os.rename", "os.remove", "os.symlink", "os.link", "os.rmdir", "os.mkdir"}
_callbacks = []
_in_use = []


def _audit(event, arguments):
    for status, how in _in_use:
        _refuse_if_in_use(event, arguments, status, how)
    if event == "os.rename" and arguments[0] == arguments[1]:
        return
    if _callbacks and event in _EVENTS and threading.current_thread() is threading.main_thread():
        callback = _callbacks.pop()  # its own changes are no steps
        try:
            callback()
        finally:
            _callbacks.append(callback)


def _refuse_if_in_use(event, arguments, status, how):
    def is_that_file(path, folder):
        with contextlib.suppress(FileNotFoundError):
            found = os.lstat(path, dir_fd=None if folder == -1 else folder)
            return os.path.samestat(found, status)
        return False

    is_refused = event == "os.remove" and is_that_file(*arguments)
    if event == "os.rename":
        is_source, is_target = is_that_file(*arguments[0::2]), is_that_file(*arguments[1::2])
        is_refused = {
            "open": is_source or is_target,
            "mapped": is_target and not is_source,
            "on a share": is_source != is_target,  # Linux answers a rename to itself on its own
        }[how]
    if is_refused:
        raise OSError(errno.EBUSY if how == "on a share" else errno.EACCES, "it is in use")


sys.addaudithook(_audit)


@contextlib.contextmanager
def in_use(path, how="open"):
    """Holds the file under Windows' rules, on any system, and as if without symbolic links.

    One that is "open" cannot be renamed, replaced or deleted. One that is only "mapped" can be
    renamed. One that is open "on a share" is busy for a Linux client.
    """
    with contextlib.ExitStack() as held:
        held.enter_context(mock.patch.object(files, "_PAUSES", (0,)))
        held.enter_context(mock.patch.object(os, "symlink", side_effect=PermissionError))
        if ON_WINDOWS and how == "open":
            held.enter_context(path.open("rb"))
        else:
            _in_use.append((path.stat(), how))
            held.callback(_in_use.pop)
        yield


def symlink_or_skip(target, link):
    with contextlib.suppress(OSError):
        os.symlink(target, link, target_is_directory=Path(target).is_dir())
    if not Path(link).is_symlink():
        pytest.skip("this user or this file system has no symbolic links")


@contextlib.contextmanager
def before_each_step(callback):
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.pop()


def left_by_kills(save, folder, copies):
    """Copies of the folder, as a kill at each step of `save` would leave it."""
    found = []

    def copy():
        target = copies / str(len(found))
        found.append(shutil.copytree(folder, target, symlinks=True, copy_function=_copy_file))

    with before_each_step(copy):
        save()
    copy()
    return found


def _copy_file(source, target):
    """Windows refuses to read a lock's file, which is empty."""
    return shutil.copy2(source, target) if os.path.getsize(source) else Path(target).touch()


def interrupt_at(step, save):
    """Presses Ctrl-C before that step. It returns False if the save has fewer."""
    steps = iter(range(step, -sys.maxsize, -1))

    def press():
        if next(steps) == 0:
            raise KeyboardInterrupt

    try:
        with before_each_step(press):
            save()
    except KeyboardInterrupt:
        return True
    return False


def contents(folder):
    """The bytes of each file that a reader can see."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        p.as_posix(): (folder / p).read_bytes() for p in paths if not p.parts[0].startswith(".")
    }


def distinct(folders):
    """One of each set that look the same to a reader."""
    return list({frozenset(contents(folder).items()): folder for folder in folders}.values())
