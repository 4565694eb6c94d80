"""Which files a command line names, and reading and replacing one."""

import ast
import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from opdeck._utils.files import atomic_write

from .rewriting import Ported, parse, port

FAULTS = (MemoryError, OSError, RecursionError, SyntaxError, ValueError)
"""What a file that cannot be read, parsed or written raises."""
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


def _read(path: Path) -> bytes:
    if path.suffix.lower() == NOTEBOOK:
        raise ValueError("notebooks are not read: export it with `jupyter nbconvert --to script`")
    if not path.is_file():
        raise ValueError("it is not a regular file")
    data = path.read_bytes()
    is_script = data.startswith(b"#!") and b"python" in data.partition(b"\n")[0]
    if path.suffix.lower() not in _SUFFIXES and not is_script:  # JSON would parse
        raise ValueError("it is not a Python file")
    return data


def class_with_cuda(paths: Sequence[Path]) -> str:
    """A class that has a method `cuda` but no `to`. Any file's `x.cuda()` may be calling it."""
    for path in paths:
        with contextlib.suppress(*FAULTS):  # port_file() reports them
            data = _read(path)
            nodes = ast.walk(parse(data)) if b"def cuda" in data else ()
            for found in (node for node in nodes if isinstance(node, ast.ClassDef)):
                methods = [each.name for each in found.body if isinstance(each, ast.FunctionDef)]
                if "cuda" in methods and "to" not in methods:
                    return f"{found.name} in {path}"
    return ""


def port_file(path: Path, *, fix: bool, class_with_cuda: str) -> Ported:
    """The file is replaced in one step, or not at all."""
    data, is_package = _read(path), path.name == "__init__.py"
    ported = port(data, fix=fix, is_package=is_package, class_with_cuda=class_with_cuda)
    if ported.data != data:
        if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise PermissionError("it is read-only")
        with atomic_write(path) as draft:
            draft.write_bytes(ported.data)
    return ported
