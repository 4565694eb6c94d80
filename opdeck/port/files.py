"""Finds, reads and replaces the files to port."""

import ast
import contextlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from opdeck._utils.files import atomic_write, is_link

from .rewriting import Ported, parse, port
from .source import Project

FAULTS = (MemoryError, OSError, RecursionError, SyntaxError, ValueError)
"""What a file that cannot be read, parsed or written raises."""
NOTEBOOK = ".ipynb"
_SUFFIXES = (".py", ".pyw")
_IMPORT = re.compile(r"(?:\bfrom [\w.]+ +)?\bimport +(?:\([^)]*|.*)")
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
        if path.name.startswith(".") or is_link(path):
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


class Survey(NamedTuple):
    """What is known of the files of a run, and of those beside them."""

    imported: set[str]
    """Each word of their import statements."""
    class_with_cuda: str


def survey(paths: Sequence[Path]) -> Survey:
    imported: set[str] = set()
    class_with_cuda = ""
    neighbours = (each for folder in {p.parent for p in paths} for each in folder.glob("*.py"))
    for path in dict.fromkeys([*paths, *sorted(neighbours)]):
        with contextlib.suppress(*FAULTS):  # port_file() reports them
            data = _read(path)
            for statement in _IMPORT.findall(data.decode(errors="replace")):
                imported.update(re.findall(r"\w+", statement))
            if not class_with_cuda and b"def cuda" in data and (name := _class_with_cuda(data)):
                class_with_cuda = f"{name} in {path}"
    return Survey(imported, class_with_cuda)


def _class_with_cuda(data: bytes) -> str:
    for node in ast.walk(parse(data)):
        if isinstance(node, ast.ClassDef):
            methods = [each.name for each in node.body if isinstance(each, ast.FunctionDef)]
            if "cuda" in methods and "to" not in methods:
                return node.name
    return ""


def port_file(path: Path, others: Survey, *, fix: bool) -> Ported:
    """The file is replaced in one step, or not at all."""
    data = _read(path)
    is_imported = path.stem in others.imported or path.with_name("__init__.py").exists()
    project = Project(path.name == "__init__.py", is_imported, others.class_with_cuda)
    ported = port(data, fix=fix, project=project)
    if ported.data != data:
        if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise PermissionError("it is read-only")
        with atomic_write(path) as draft:
            draft.write_bytes(ported.data)
    return ported
