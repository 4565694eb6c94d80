"""Stops a save before each of its changes to the file system."""

import contextlib
import shutil
import sys
import threading

_EVENTS = {"os.rename", "os.remove", "os.symlink", "os.link", "os.rmdir", "os.mkdir"}
_callbacks = []


def _audit(event, _):
    if _callbacks and event in _EVENTS and threading.current_thread() is threading.main_thread():
        callback = _callbacks.pop()  # its own changes are no steps
        try:
            callback()
        finally:
            _callbacks.append(callback)


sys.addaudithook(_audit)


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
        found.append(shutil.copytree(folder, copies / str(len(found)), symlinks=True))

    with before_each_step(copy):
        save()
    copy()
    return found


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
    return {str(p): (folder / p).read_bytes() for p in paths if not p.parts[0].startswith(".")}


def distinct(folders):
    """One of each set that look the same to a reader."""
    return list({frozenset(contents(folder).items()): folder for folder in folders}.values())
