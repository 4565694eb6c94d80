"""The build cache. Any state that a crash or another process leaves in it is safe to meet.

A library is stored as `<op>-<variant>-<recipe>/<compiler>-<checksum>.so`, or under its
technology's suffix. Its checksum is in its name, so one rename publishes both, and the lock only
saves duplicate work. Beside it may lie records, `<compiler>-<checksum>.<hash>.json`, of the files
that each build of it read.
"""

import atexit
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from opdeck._utils.errors import tolerating
from opdeck._utils.files import atomic_write

from .digest import digest

_LOCK_SECONDS = 60
_UNUSED_SECONDS = 30 * 24 * 3600


Suits = Callable[[Iterator[bytes]], bool]
Compile = Callable[[Path], bytes | None]  # writes a library there, and may return its record


def cache_root() -> Path:
    if chosen := os.environ.get("OPDECK_CACHE_DIR", "").strip():
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("opdeck")


def find(
    folder: Path, compiler: str = "*", suits: Suits = lambda records: True, suffix: str = ".so"
) -> Path | None:
    """An intact library in `folder` that `compiler` built, and whose records suit the caller."""
    with tolerating(OSError):
        for path in sorted(folder.glob(f"{compiler}-*{suffix}")):
            with tolerating(OSError):
                if suits(_records(path)) and _checksum_in(path) == digest(path.read_bytes()):
                    return path
    return None


def mark_used(library: Path) -> None:
    with tolerating(OSError):
        os.utime(library.parent)


def build(
    folder: Path,
    compiler: str,
    compile_to: Compile,
    suits: Suits = lambda records: True,
    suffix: str = ".so",
) -> Path:
    """Put `compiler`'s library into `folder`, unless another process does so first."""
    with tolerating(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            found = find(folder, compiler, suits, suffix)
            return found or _publish(folder, compiler, compile_to, suffix)
    # An unwritable or full cache costs a build in each process, and no more.
    private = Path(tempfile.mkdtemp(prefix="opdeck-"))
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    return _publish(private, compiler, compile_to, suffix)


def note_failure(folder: Path, compiler: str, message: str | None) -> None:
    """Keep why the last build failed, for the report. None says that it did not."""
    note = folder / f"{compiler}.failure"
    with tolerating(OSError):
        if message is None:
            note.unlink(missing_ok=True)
            return
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(note) as draft:
            draft.write_text(message, encoding="utf-8", errors="replace")


def failure_in(folder: Path, compiler: str) -> str | None:
    with tolerating(OSError):
        return (folder / f"{compiler}.failure").read_text(encoding="utf-8", errors="replace")
    return None


def prune(op: str) -> None:
    """Drop the op's builds that nothing has loaded for a month."""
    for folder in cache_root().glob(f"{op}-*-{'[0-9a-f]' * 24}"):
        with tolerating(OSError):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder)


def _publish(folder: Path, compiler: str, compile_to: Compile, suffix: str) -> Path:
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, f"library{suffix}")
        record = compile_to(draft)
        library = folder / f"{compiler}-{digest(draft.read_bytes())}{suffix}"
        if record:
            _drop_superseded(folder, compiler)
            (folder / f"{_stem(library)}.{digest(record)}.json").write_bytes(record)
        return draft.replace(library)


def _drop_superseded(folder: Path, compiler: str) -> None:
    """Each edit of a header adds a library to a folder that stays in use."""
    for path in folder.glob(f"{compiler}-*"):
        with tolerating(OSError):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                path.unlink()


def _records(library: Path) -> Iterator[bytes]:
    for path in library.parent.glob(f"{_stem(library)}.*.json"):
        record = path.read_bytes()
        if path.suffixes[0] == f".{digest(record)}":
            yield record


def _checksum_in(library: Path) -> str:
    return _stem(library).partition("-")[2]


def _stem(library: Path) -> str:
    return library.name.partition(".")[0]


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    import filelock

    with contextlib.ExitStack() as held:
        # A stuck holder, like a file system without locks, only means that this process builds its
        # own copy.
        with tolerating(OSError, NotImplementedError), contextlib.suppress(filelock.Timeout):
            held.enter_context(filelock.FileLock(folder / "lock", timeout=_LOCK_SECONDS))
        yield
