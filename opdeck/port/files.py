"""Which files a command line names, and reading and replacing one."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from opdeck._utils.files import atomic_write

from .rewriting import Ported, port

NOTEBOOK = ".ipynb"
_SUFFIXES = (".py", ".pyw")
_OTHERS_CODE = ("__pycache__", "dist-packages", "node_modules", "site-packages")
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")


def files_in(paths: Sequence[Path]) -> list[Path]:
    """Each named file, and the Python files and notebooks under each named folder, once."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        for file in _walk(path) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _walk(folder: Path) -> Iterator[Path]:
    """Links are not followed: they may lead out of the project."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.is_symlink():
            continue
        if not path.is_dir():
            if path.suffix.lower() in (*_SUFFIXES, NOTEBOOK):
                yield path
        elif path.name not in _OTHERS_CODE and not _is_environment(path):
            yield from _walk(path)


def _is_environment(folder: Path) -> bool:
    return any((folder / sign).exists() for sign in _ENVIRONMENT_SIGNS)


def port_file(path: Path, *, fix: bool) -> Ported:
    """The file is replaced in one step, or not at all."""
    if path.suffix.lower() == NOTEBOOK:
        raise ValueError("notebooks are not read: export it with `jupyter nbconvert --to script`")
    if not path.is_file():
        raise ValueError("it is not a regular file")
    data = path.read_bytes()
    is_script = data.startswith(b"#!") and b"python" in data.partition(b"\n")[0]
    if path.suffix.lower() not in _SUFFIXES and not is_script:  # JSON would parse
        raise ValueError("it is not a Python file")
    ported = port(data, fix=fix, is_package=path.name == "__init__.py")
    if ported.data != data:
        if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise PermissionError("it is read-only")
        with atomic_write(path) as draft:
            draft.write_bytes(ported.data)
    return ported
