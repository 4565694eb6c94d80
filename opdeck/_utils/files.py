"""Writes files so that a kill, or another writer, leaves them whole."""

import contextlib
import errno
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_LOCK = ".opdeck-lock"


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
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

    The lock is on a file, since NFS keeps a lock on a folder to one machine.
    """
    with contextlib.ExitStack() as held:
        is_locked = False
        with contextlib.suppress(ImportError, OSError):
            while not is_locked:
                is_locked = _wait_for_lock(folder / _LOCK, held)
        yield is_locked


def _wait_for_lock(path: Path, held: contextlib.ExitStack) -> bool:
    """Each holder deletes the file as it leaves. This is False if that happened during the wait."""
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        with contextlib.ExitStack() as attempt:
            attempt.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing would not be enough if a child, forked meanwhile, shared the descriptor.
            attempt.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            if not os.path.samestat(os.fstat(descriptor), path.stat()):
                return False
            attempt.callback(path.unlink, missing_ok=True)
            held.push(attempt.pop_all())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        path.unlink(missing_ok=True)
        raise
    return True


def crc32_of_the_rest(file: BinaryIO) -> str:
    """Of the bytes from the file's position on, in eight hexadecimal digits."""
    checksum = 0
    while piece := file.read(1 << 20):
        checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"
