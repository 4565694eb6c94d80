"""The build cache. It stays valid whatever state a crash or another process leaves it in.

A library is stored as `<op>-<variant>-<recipe>/<compiler>-<checksum>.so`, or under its technology's
suffix. Its checksum is in its name, so one rename publishes both, and a truncated library is
rebuilt and never loaded. The lock only saves duplicate work: it is the operating system's, so it
dies with a killed builder, and where locks do not work each process builds its own copy.

Beside a plugin's library lie records, `<compiler>-<checksum>.<hash>.json`, with the checksums of
the files that each build of it read. A warm load compares those files, and runs no compiler.

If the cache cannot be written, the library is built in a temporary folder for this process. A build
that goes unused for 30 days is deleted by the op's next build.
"""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from opdeck._utils.errors import tolerating
from opdeck._utils.files import atomic_write

from .digest import digest

_LOCK_SECONDS = 60
_DAY_SECONDS = 24 * 3600
_UNUSED_SECONDS = 30 * _DAY_SECONDS
_SCRATCH = "opdeck-build-"
_LONGEST_PLAIN_ROOT = 100  # Windows takes paths of 260 characters, and ours add up to 160


RecordFilter = Callable[[Iterator[bytes]], bool]
Compile = Callable[[Path], bytes | None]  # writes a library there, and may return its record


def cache_root() -> Path:
    if chosen := os.environ.get("OPDECK_CACHE_DIR", "").strip():
        return _allowing_long_paths(Path(chosen).expanduser().absolute())
    import platformdirs

    return _allowing_long_paths(platformdirs.user_cache_path("opdeck", appauthor=False))


def _allowing_long_paths(root: Path) -> Path:
    """Windows lifts its limit on the length of a path that is spelled in its extended form."""
    if sys.platform != "win32" or len(str(root)) <= _LONGEST_PLAIN_ROOT:
        return root
    whole = os.path.abspath(root)
    if whole.startswith("\\\\?\\"):
        return root
    is_on_network = whole.startswith("\\\\")
    return Path(rf"\\?\UNC{whole[1:]}" if is_on_network else rf"\\?\{whole}")


def find(
    folder: Path,
    compiler: str = "*",
    accepts: RecordFilter = lambda records: True,
    suffix: str = ".so",
) -> Path | None:
    """An intact library in `folder` that `compiler` built, and whose records `accepts` accepts."""
    with tolerating(OSError):
        for path in sorted(folder.glob(f"{compiler}-*{suffix}")):
            with tolerating(OSError):
                if accepts(_records(path)) and _is_intact(path):
                    return path
    return None


def mark_used(library: Path) -> None:
    with tolerating(OSError):
        os.utime(library.parent)


def build(
    folder: Path,
    compiler: str,
    compile_to: Compile,
    accepts: RecordFilter = lambda records: True,
    suffix: str = ".so",
) -> Path:
    """Put `compiler`'s library into `folder`, unless another process does so first."""
    with _lock(folder), contextlib.ExitStack() as cleanup:
        if found := find(folder, compiler, accepts, suffix):
            return found
        scratch = _scratch_folder()
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        draft = scratch / f"library{suffix}"
        record = compile_to(draft)
        library = draft.rename(scratch / f"{compiler}-{digest(draft.read_bytes())}{suffix}")
        with tolerating(OSError):
            return _publish(library, record, folder, compiler)
        # An unwritable or full cache costs a build in each process, and no more.
        atexit.register(cleanup.pop_all().close)
        return library


def note_failure(folder: Path, compiler: str, message: str | None) -> None:
    """Record why the last build failed, for the report. None clears the record."""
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
    with tolerating(OSError):  # such as a cache in another user's home
        _drop_older(cache_root().glob(f"{op}-*-{'[0-9a-f]' * 24}"), _UNUSED_SECONDS)


def _scratch_folder() -> Path:
    """A folder to compile in, outside the cache, whose path may be too long for a compiler."""
    if sys.platform == "win32":  # where a process cannot delete a library that it has loaded
        _drop_older(Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*"), _DAY_SECONDS)
    return Path(tempfile.mkdtemp(prefix=_SCRATCH))


def _publish(built: Path, record: bytes | None, folder: Path, compiler: str) -> Path:
    library = folder / built.name
    if record:
        # Each edit of a header adds a library to a folder that stays in use.
        _drop_older(folder.glob(f"{compiler}-*"), _UNUSED_SECONDS)
        (folder / f"{_stem(library)}.{digest(record)}.json").write_bytes(record)
    # The same bytes may be here already, and Windows cannot replace them while they are loaded.
    if not (library.exists() and _is_intact(library)):
        draft = folder / f".{os.urandom(4).hex()}.partial"
        try:
            shutil.copyfile(built, draft)
            with tolerating(OSError):  # not every file system has modes
                shutil.copymode(built, draft)
            draft.replace(library)
        finally:
            draft.unlink(missing_ok=True)
    return library


def _drop_older(paths: Iterable[Path], seconds: float) -> None:
    for path in paths:
        with tolerating(OSError):
            if time.time() - path.stat().st_mtime > seconds:
                remove = shutil.rmtree if path.is_dir() else os.unlink
                remove(path)


def _records(library: Path) -> Iterator[bytes]:
    for path in library.parent.glob(f"{_stem(library)}.*.json"):
        record = path.read_bytes()
        if path.suffixes[0] == f".{digest(record)}":
            yield record


def _is_intact(library: Path) -> bool:
    return _stem(library).partition("-")[2] == digest(library.read_bytes())


def _stem(library: Path) -> str:
    return library.name.partition(".")[0]


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    import filelock

    with contextlib.ExitStack() as held:
        # A stuck holder, like a file system without locks, only means that this process builds its
        # own copy.
        with tolerating(OSError, NotImplementedError), contextlib.suppress(filelock.Timeout):
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(folder / "lock", timeout=_LOCK_SECONDS))
        yield
