"""The public surface: the packages' exports, their documented members, and the command's options.

public_api.txt records it, and the API reference shows what that file lists. A member joins it when
the manual shows it, or when its line is added by hand.

Run this file to add what is new to public_api.txt. It never drops a promise: to break one, delete
its line by hand, and put the upgrade step in the changelog.
"""

import argparse
import ast
import importlib
import inspect
import math
import re

import torch
from manual import MANUAL, ROOT

from opdeck.cli import make_parser

RECORD = ROOT / "tests/public_api.txt"
PUBLIC_MODULES = [
    "opdeck",
    "opdeck.accelerator",
    *sorted(
        f"opdeck.backends.{path.parent.name}"
        for path in ROOT.glob("opdeck/backends/[a-z]*/__init__.py")
    ),
    "opdeck.inject",
    "opdeck.integrations.deepspeed",
    "opdeck.integrations.peft",
    "opdeck.integrations.transformers",
    "opdeck.io",
    "opdeck.nn",
    "opdeck.op_builder",
    "opdeck.op_builder.checks",
    "opdeck.op_builder.sharding",
    "opdeck.ops",
    "opdeck.optim",
    "opdeck.parallel",
    "opdeck.testing",
]


def code_in_the_manual():
    """Its blocks and its spans. The architecture page describes the insides, so it is left out."""
    pages = [ROOT / "README.md", *MANUAL]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def exported():
    for name in PUBLIC_MODULES:
        module = importlib.import_module(name)
        for attribute in sorted(module.__all__):
            yield f"{name}.{attribute}", getattr(module, attribute)


def signature_of(function):
    shown = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name.startswith("_"):
            continue
        default = parameter.default
        if default is not parameter.empty and not is_literal(default):
            default = ...
        shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def is_literal(value):
    """Whether `parameters_in` can read its repr back."""
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    if isinstance(value, torch.dtype | float):
        return True
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return False
    return True


def own_members(kind):
    """Those that opdeck defines, and that no exported base class has."""
    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "opdeck"]
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    public_bases = [base for base in bases[1:] if any(base is value for _, value in exported())]
    return sorted(name for name in names if not any(hasattr(base, name) for base in public_bases))


def flags_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from flags_of(child)
        else:
            for flag in action.option_strings:
                yield parser.prog, flag


def surface():
    """Each name, with the signature of a function or constructor."""
    words = set(re.findall(r"\w+", code_in_the_manual()))
    words.discard("role")  # the manual shows a chat message's, and not QuantizedWeight's
    promised = recorded()
    found = {}
    for name, value in exported():
        if not inspect.isclass(value):
            found[name] = signature_of(value) if inspect.isfunction(value) else ""
            continue
        found[name] = signature_of(value.__init__) if inspect.isfunction(value.__init__) else ""
        for member in own_members(value):
            is_public = member in words or f"{name}.{member}" in promised
            if is_public and not member.startswith("_"):
                attribute = getattr(value, member, None)
                is_method = inspect.isfunction(attribute) or inspect.ismethod(attribute)
                found[f"{name}.{member}"] = signature_of(attribute) if is_method else ""
    for command, flag in flags_of(make_parser()):
        if flag not in ("-h", "--help"):
            found[f"{command} {flag}"] = ""
    return found


def recorded():
    lines = (re.fullmatch(r"([^(]+)(.*)", line) for line in RECORD.read_text().splitlines())
    return {line[1]: line[2] for line in lines}


def parameters_in(signature):
    namespace = {"torch": torch, "inf": math.inf}
    exec(f"def function{signature}: pass", namespace)
    return inspect.signature(namespace["function"]).parameters


def takes_every_call_of(promised, present):
    """Whether each call that fits the first signature fits the second, with the same meaning."""
    if not promised or not present:
        return not promised
    old, new = parameters_in(promised), parameters_in(present)
    by_position = [p.name for p in old.values() if p.kind <= p.VAR_POSITIONAL]
    if list(new)[: len(by_position)] != by_position:
        return False
    for name, parameter in old.items():
        kinds = {parameter.kind, parameter.POSITIONAL_OR_KEYWORD}
        if name not in new or new[name].kind not in kinds:
            return False
        if parameter.default is not parameter.empty and new[name].default != parameter.default:
            return False
    added = [parameter for name, parameter in new.items() if name not in old]
    return all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added
    )


def broken_promises(promised, present):
    return [
        name + signature
        for name, signature in promised.items()
        if name not in present or not takes_every_call_of(signature, present[name])
    ]


if __name__ == "__main__":
    present = surface()
    if broken := broken_promises(recorded(), present):
        raise SystemExit("\n".join(["These promises would be broken:", *broken]))
    RECORD.write_text("".join(f"{name}{signature}\n" for name, signature in present.items()))
