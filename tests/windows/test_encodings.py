"""Windows reads and writes text in its code page, unless a call names an encoding."""

import ast

import pytest
from support import ROOT


def calls_without_an_encoding(source):
    for call in ast.walk(ast.parse(source)):
        is_suspect = isinstance(call, ast.Call) and is_for_text(call)
        if is_suspect and "encoding" not in (keyword.arg for keyword in call.keywords):
            yield call.lineno


def is_for_text(call):
    name = ast.unparse(call.func)
    words = [argument.value for argument in call.args if isinstance(argument, ast.Constant)]
    modes = [word for word in words if isinstance(word, str)]
    if name == "open" or (name.endswith(".open") and (modes or not call.args)):
        return not any("b" in mode for mode in modes)
    asks_for_text = any(ast.unparse(keyword) == "text=True" for keyword in call.keywords)
    return asks_for_text or name.endswith((".read_text", ".write_text"))


@pytest.mark.parametrize(
    "call", ["open(p)", "p.open()", "p.open('w')", "(a / b).read_text()", "run(c, text=True)"]
)
def test_each_kind_of_call_is_seen(call):
    assert list(calls_without_an_encoding(call)) == [1]


def test_the_package_always_names_an_encoding():
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path in sorted((ROOT / "opdeck").rglob("*.py"))
        for line in calls_without_an_encoding(path.read_bytes())
    ]
    assert not found
