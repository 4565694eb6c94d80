"""Replaces a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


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
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)  # a library may have put a file of its own in the draft's place
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
