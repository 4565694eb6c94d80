"""The exports, the manual and public_api.txt name the same things. See surface.py."""

import math
import pkgutil
import re

import pytest
import torch
from manual import ROOT
from surface import (
    PUBLIC_MODULES,
    broken_promises,
    code_in_the_manual,
    exported,
    recorded,
    signature_of,
    surface,
    takes_every_call_of,
)


def test_every_recorded_call_still_fits():
    assert broken_promises(recorded(), surface()) == []


def test_the_record_has_all_that_is_documented():
    assert surface() == recorded()


def test_every_exported_class_and_function_has_a_docstring():
    callables = {name: value for name, value in exported() if callable(value)}
    assert [name for name, value in callables.items() if not value.__doc__] == []


def test_the_reference_has_every_public_module():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/api/*.rst"))
    assert sorted(re.findall(r"automodule:: (\S+)", pages)) == sorted(PUBLIC_MODULES)


def test_the_manual_imports_only_what_exists():
    code = code_in_the_manual()
    names = set(re.findall(r"(?<![\w./-])opdeck(?:\.\w+)+(?=\()", code))
    for module, imported in re.findall(r"from (opdeck(?:\.\w+)*) import (.+)", code):
        names.update(f"{module}.{name}" for name in re.findall(r"\w+", imported.partition("#")[0]))
    assert len(names) > 40
    for name in names:
        pkgutil.resolve_name(name)


@pytest.mark.parametrize(
    ("present", "fits"),
    [
        ("(x, bits=8, *, name=None)", True),
        ("(x, bits=8, size=1, *, name=None, more=2)", True),
        ("(x, bits=8, name=None)", True),
        ("(x=0, bits=8, *, name=None)", True),
        ("(x, bits=4, *, name=None)", False),
        ("(x, bits, *, name=None)", False),
        ("(x, size=1, bits=8, *, name=None)", False),
        ("(x, *, bits=8, name=None)", False),
        ("(x, bits=8, *, label=None)", False),
        ("(x, bits=8, *, name=None, size)", False),
        ("", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(present, fits):
    assert takes_every_call_of("(x, bits=8, *, name=None)", present) is fits


def test_a_default_dtype_or_bound_may_not_change():
    promised = signature_of(lambda dtype=torch.float32, bounds=(0, math.inf): None)
    for changed in (
        lambda dtype=torch.float16, bounds=(0, math.inf): None,
        lambda dtype=torch.float32, bounds=(1, math.inf): None,
    ):
        assert not takes_every_call_of(promised, signature_of(changed))
