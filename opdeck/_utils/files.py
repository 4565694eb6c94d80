"""File operations that stay consistent if the process is killed or another one writes."""

import contextlib
import errno
import os
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_LOCK = ".opdeck-lock"
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6)  # in seconds, between attempts on a file that is in use


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], *, follows_link: bool = True) -> Iterator[Path]:
    """Yields an empty temporary file, which replaces `path` if the block raises nothing."""
    target = Path(path).resolve() if follows_link else Path(path).absolute()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    require_replaceable(target)
    draft = target.with_name(f".{target.name[:64]}.{os.urandom(4).hex()}.partial")
    draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
    try:
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        sync_file(draft)
        set_mode(draft, mode)  # a library may have put a file of its own in the draft's place
        move(draft, target)
    finally:
        with contextlib.suppress(PermissionError):  # which would hide the first error
            remove(draft)


def require_replaceable(path: Path) -> None:
    """Raises early if the file is read-only or in use, so that Windows would not replace it."""
    with contextlib.suppress(FileNotFoundError):
        if getattr(path.lstat(), "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_READONLY:
            raise PermissionError(errno.EACCES, f"cannot replace {path}: it is marked read-only")
        # This changes nothing, but is refused as any other rename would be.
        _retry_while_in_use(lambda: os.rename(path, path), f"replace {path}")


def move(source: Path, target: Path) -> None:
    """Renames atomically, over any file. It raises `PermissionError` if either is in use."""
    _retry_while_in_use(lambda: os.replace(source, target), f"rename {source} to {target}")


def remove(path: Path) -> None:
    """Deletes the file if it exists. It raises `PermissionError` if the file is in use."""
    _retry_while_in_use(lambda: path.unlink(missing_ok=True), f"delete {path}")


def _retry_while_in_use(change: Callable[[], None], what: str) -> None:
    """Readers, virus scanners and indexers hold a file for a moment. SMB reports that as EBUSY."""
    for pause in (*_PAUSES, None):
        try:
            return change()
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.EBUSY:
                raise
            if pause is None:
                raise PermissionError(
                    error.errno,
                    f"cannot {what}: {error.strerror}. Check its permissions. On Windows and its "
                    "shares, check too that no program has it open or mapped, not even this one",
                ) from None
            time.sleep(pause)


def set_mode(path: Path, mode: int) -> None:
    """exFAT and SMB give all files one mode, and may refuse even to set that."""
    if path.stat().st_mode != mode:
        path.chmod(stat.S_IMODE(mode))


def is_link(path: Path) -> bool:
    """`is_symlink` overlooks a junction, the link to a folder that anyone can make on Windows."""
    return path.is_symlink() or path.resolve() != path.parent.resolve() / path.name


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:  # Windows syncs only what is open for writing
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Flushes the folder's entries to disk, where the system allows it."""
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
        with contextlib.suppress(OSError):
            while not is_locked:
                is_locked = _wait_for_lock(folder / _LOCK, held)
        yield is_locked


def _wait_for_lock(path: Path, held: contextlib.ExitStack) -> bool:
    """Each holder deletes the file as it leaves. This is False if that happened during the wait."""
    if sys.platform == "win32":
        import filelock  # which deletes its file only here, where no waiter's can be deleted

        held.enter_context(filelock.FileLock(path))
        return True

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
    """The checksum from the file's position to its end, in eight hexadecimal digits."""
    checksum = 0
    while piece := file.read(1 << 20):
        checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"
