"""Fingerprints Python code together with the code that it imports, without running any."""

import ast
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

from opdeck._utils.errors import tolerating

from .digest import digest

# A fingerprint that includes this is valid for one process only.
THIS_PROCESS = os.urandom(8).hex()
_MOST_FILES = 200
_INSTALLED = {"site-packages", "dist-packages"}
_FRAMEWORKS = {"opdeck", "torch", "triton"}
# Parsing only these statements is many times quicker than parsing whole files.
_STATEMENT = re.compile(
    rb"(?:^|[:;])[ \t]*((?:from[ \t]+[\w.]+[ \t]+)?import\b[ \t]*"
    rb"(?:\((?:#.*\n|[^)#])*\)|(?:\\\r?\n|[^;\n])+))",
    re.MULTILINE,
)


def fingerprint_with_imports(files: Iterable[Path], package: str) -> str:
    """A hash of the modules of `package` in `files`, and of all that they import.

    Imports are followed through the project itself and through other code that can be edited. Of an
    installed library, only the modules that are imported by name count.
    """
    project = ".".join(package.split(".")[: 2 if package.startswith("opdeck.") else 1])
    pending = [(path, package) for path in files]
    code = {path: path.read_bytes() for path, _ in pending}
    while pending:
        path, parent = pending.pop()
        for name in sorted(set(_imported_names(code[path], parent))):
            if (found := _file_of(name)) is None or found in code:
                continue
            code[found] = found.read_bytes()
            is_library = name.partition(".")[0] in _FRAMEWORKS or _INSTALLED & set(found.parts)
            if f"{name}.".startswith(f"{project}.") or not is_library:
                is_package = found.stem == "__init__"
                pending.append((found, name if is_package else name.rpartition(".")[0]))
        if len(code) > _MOST_FILES:  # checking the kernel again is quicker than reading on
            return THIS_PROCESS
    return digest(*code.values())


def fingerprint_of_code(*definitions: object) -> str:
    """A hash of the files that define these functions, classes or objects, and of their imports."""
    files: dict[Path, str] = {}
    for definition in definitions:
        if (found := file_defining(definition)) is None:
            return THIS_PROCESS  # there is no source file to hash
        module = inspect.getmodule(_unwrapped(definition))
        files[found] = getattr(module, "__package__", None) or ""
    return digest(*(fingerprint_with_imports([path], package) for path, package in files.items()))


def file_defining(definition: object) -> Path | None:
    with tolerating(TypeError, OSError):
        if (path := Path(inspect.getfile(_unwrapped(definition)))).is_file():
            return path
    return None


def _unwrapped(definition: object) -> Callable[..., object]:
    while isinstance(definition, partial):
        definition = definition.func
    is_code = inspect.isroutine(definition) or inspect.isclass(definition)
    return definition if is_code and callable(definition) else type(definition)


def _imported_names(code: bytes, package: str) -> Iterator[str]:
    """`from a import b` gives both `a` and `a.b`, which may be a module."""
    for statement in _STATEMENT.findall(code):
        try:
            node = ast.parse(statement).body[0]
        except (SyntaxError, ValueError):  # words in a comment or a string
            continue
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with tolerating(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _file_of(name: str) -> Path | None:
    """The module's source file. None for the standard library, and for compiled modules."""
    top, *parts = name.split(".")
    if top in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    folders = list(spec.submodule_search_locations or ()) if spec else []
    for part in parts:
        spec = PathFinder.find_spec(part, folders)
        folders = [os.path.join(folder, part) for folder in folders]
    path = Path(spec.origin or "") if spec else Path()
    return path if path.suffix == ".py" and path.is_file() else None
