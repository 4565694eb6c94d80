"""Writes files so that a kill, or another writer, leaves them whole."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty draft that takes the place of `path` once the block ends well."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    draft = target.with_name(f".{target.name[:64]}.{os.urandom(4).hex()}.partial")
    draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
    try:
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        sync_file(draft)
        draft.chmod(mode)  # a library may have put a file of its own in the draft's place
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:  # Windows syncs only what is open for writing
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Puts its names on the disk, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Waits for the folder's lock, and yields False if the system has no such locks.

    The lock is on the folder itself, since a lock file would stay in it.
    """
    with contextlib.ExitStack() as stack:
        is_locked = False
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing would not be enough if a child, forked meanwhile, shared the descriptor.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            is_locked = True
        yield is_locked


def crc32_of_the_rest(file: BinaryIO) -> str:
    """Of the bytes from the file's position on, in eight hexadecimal digits."""
    checksum = 0
    while piece := file.read(1 << 20):
        checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"
