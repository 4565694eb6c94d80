"""The build cache. Any state that a crash or another process leaves in it is safe to meet.

A library is stored as `<op>-<variant>-<recipe>/<compiler>-<checksum>.so`. Its checksum is in its
name, so one rename publishes both, and the lock only saves duplicate work.
"""

import atexit
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ._digest import digest

_LOCK_SECONDS = 60
_UNUSED_SECONDS = 30 * 24 * 3600


def cache_root() -> Path:
    if chosen := os.environ.get("OPDECK_CACHE_DIR", "").strip():
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("opdeck")


def find(folder: Path, compiler: str = "*") -> Path | None:
    """An intact library in `folder` that `compiler` built."""
    with contextlib.suppress(OSError):
        for path in sorted(folder.glob(f"{compiler}-*.so")):
            with contextlib.suppress(OSError):
                if path.stem.partition("-")[2] == digest(path.read_bytes()):
                    return path
    return None


def mark_used(library: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(library.parent)


def build(folder: Path, compiler: str, compile_to: Callable[[Path], None]) -> Path:
    """Put `compiler`'s library into `folder`, unless another process does so first."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            return find(folder, compiler) or _publish(folder, compiler, compile_to)
    except OSError:  # an unwritable or full cache costs a build in each process, and no more
        private = Path(tempfile.mkdtemp(prefix="opdeck-"))
        atexit.register(shutil.rmtree, private, ignore_errors=True)
        return _publish(private, compiler, compile_to)


def prune(op: str) -> None:
    """Drop the op's builds that nothing has loaded for a month."""
    for folder in cache_root().glob(f"{op}-*-{'[0-9a-f]' * 24}"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder)


def _publish(folder: Path, compiler: str, compile_to: Callable[[Path], None]) -> Path:
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, "library.so")
        compile_to(draft)
        return draft.replace(folder / f"{compiler}-{digest(draft.read_bytes())}.so")


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    import filelock

    with contextlib.ExitStack() as held:
        # filelock.Timeout is an OSError: a stuck holder, like a file system without locks, only
        # means that this process builds its own copy.
        with contextlib.suppress(OSError, NotImplementedError):
            held.enter_context(filelock.FileLock(folder / "lock", timeout=_LOCK_SECONDS))
        yield
