"""Every public name, signature and flag. A line of public_api.txt is a promise: it may only gain
optional parameters. After adding to the surface, run this file to write the list anew."""

import argparse
import importlib
import inspect
import pkgutil
from pathlib import Path

import opdeck
from opdeck.cli import _parser

RECORD = Path(__file__).with_name("public_api.txt")


def public_modules(package=opdeck):
    yield package
    for found in pkgutil.iter_modules(package.__path__):
        # An op's folder is public through opdeck.ops, and the conformance suite as a command.
        if found.name[0] != "_" and found.name != "conformance" and package is not opdeck.ops:
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            yield from public_modules(module) if found.ispkg else [module]


def signature(function):
    bare = inspect.Parameter.empty
    public = (p for p in inspect.signature(function).parameters.values() if p.name[0] != "_")
    parameters = [p.replace(annotation=bare) for p in public]
    shown = [
        p.replace(default=...) if callable(p.default) and p.default is not bare else p
        for p in parameters
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def describe(name, value, seen):
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        yield name
    elif seen.setdefault(value, name) != name:
        yield f"{name} = {seen[value]}"
    elif inspect.isfunction(value):
        yield name + signature(value)
    else:
        public_bases = [base for base in value.__mro__[1:] if base in seen]
        bases = [b for b in value.__bases__ if b in seen or not b.__module__.startswith("opdeck")]
        if not bases and all(b.__module__.startswith("opdeck") for b in value.__mro__[:-1]):
            bases = [object]  # all between are private
        yield f"class {name}" + "".join(f" < {base.__name__}" for base in bases)
        own = [base for base in value.__mro__ if base.__module__.startswith("opdeck")]
        members = {n for base in own for n in (*vars(base), *inspect.get_annotations(base))}
        for member in sorted(members):
            inherited = any(hasattr(base, member) for base in public_bases)
            if member == "__init__" or not (member[0] == "_" or inherited):
                found = getattr(value, member, None)
                callable_here = inspect.isfunction(found) or inspect.ismethod(found)
                yield f"{name}.{member}" + (signature(found) if callable_here else "")


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from flags(child)
        elif action.dest != "help":
            yield f"$ {parser.prog} {' '.join(action.option_strings) or action.dest.upper()}"


def surface():
    seen = {}
    for module in public_modules():
        for name in sorted(getattr(module, "__all__", ())):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name), seen)
    yield from flags(_parser())


def test_the_public_surface_is_the_recorded_one():
    assert list(surface()) == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
