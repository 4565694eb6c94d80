"""Write a package for a new op or backend, which installs and passes its own tests."""

import argparse
import keyword
import os
import re
import shutil
import sys
from pathlib import Path
from string import Template

from opdeck.accelerator.discovery import own_backends
from opdeck.op_builder import all_ops

_TEMPLATES = Path(__file__).with_name("templates")
_LONGEST_NAME = 32  # with which the templates' lines still fit their limit
_RESERVED = {
    "op": {
        *("torch", "float", "check_dtype", "check_floats", "check_shape", "along_rows"),
        *("samples", "workload"),  # importing these modules would replace the function
        "op",  # its builder would be OpBuilder
        "kernel",  # an attribute of the loaded op
        "name",  # an attribute of a namespace in torch.ops
    },
    # Reports show a backend's own kernels under its name, beside these.
    "backend": {"reference", "none", "cpp", "triton"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)
    op = kinds.add_parser("op", help="an op with a reference, a gradient and a C++ kernel")
    op.add_argument("--cuda", action="store_true", help="add a CUDA C++ kernel")
    backend = kinds.add_parser("backend", help="a backend with one kernel of its own")
    backend.set_defaults(cuda=False)
    for kind in (op, backend):
        kind.add_argument("name", help="its name, such as my_name, and that of the new folder")


def run(options: argparse.Namespace) -> int:
    write_package(options.kind, options.name, Path(), cuda=options.cuda)
    print(f"Wrote the {options.kind} {options.name}. Its README.md has the steps after these:\n")
    print(f'    cd {options.name}\n    pip install -e ".[test]"\n    pytest')
    return 0


def write_package(kind: str, name: str, parent: Path, *, cuda: bool = False) -> Path:
    """Makes the folder `parent / name`, whole or not at all."""
    if problem := _problem_with(kind, name):
        raise ValueError(f"{name!r} cannot name a new {kind}: {problem}")
    folder = parent / name
    if os.path.lexists(folder):
        raise FileExistsError(f"{folder.absolute()} already exists, and was left as it is")
    # Not one of tempfile's folders, whose private permissions Windows would hand on to the files.
    draft = parent / f".{name}.{os.urandom(4).hex()}"
    draft.mkdir()
    try:
        for path, text in _files(kind, name, cuda).items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_text(text, encoding="utf-8")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def _problem_with(kind: str, name: str) -> str | None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        return (
            "use lowercase ASCII letters, digits and single underscores between them, and begin "
            "with a letter, as in my_name. The package goes into the current folder"
        )
    if not 2 <= len(name) <= _LONGEST_NAME:
        return f"use 2 to {_LONGEST_NAME} characters"
    if keyword.iskeyword(name):
        return "it is a keyword of Python"
    if sys.platform == "win32" and re.fullmatch(r"aux|con|nul|prn|(com|lpt)\d", name):
        return "Windows keeps it for a device, and no folder can have it"
    if name == "opdeck" or name in _RESERVED[kind]:
        return "the package needs that name for something else"
    if name in _built_in(kind):
        return f"opdeck has its own {kind} of that name"
    return None


def _built_in(kind: str) -> list[str]:
    if kind == "backend":
        return list(own_backends())
    return [name for name, builder in all_ops().items() if builder.is_built_in()]


def _files(kind: str, name: str, cuda: bool) -> dict[Path, str]:
    """Each file's text, by its path. A template's folder `package` becomes the Python package."""
    values = {
        "name": name,
        "Name": "".join(word.capitalize() for word in name.split("_")),
        "distribution": f"opdeck-{name.replace('_', '-')}",
        "sources": '("kernel.cpp", "kernel.cu")' if cuda else '("kernel.cpp",)',
    }
    files = {}
    for template in (_TEMPLATES / kind).rglob("*.tmpl"):
        path = template.relative_to(_TEMPLATES / kind).with_suffix("")
        if path.parts[0] == "package":
            path = Path("src", f"opdeck_{name}", *path.parts[1:])
        if cuda or path.suffix != ".cu":
            files[path] = Template(template.read_text(encoding="utf-8")).substitute(values)
    return files
