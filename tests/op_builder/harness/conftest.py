"""Throwaway ops from outside opdeck, which have no kernel until a test brings one."""

import importlib
import itertools

import pytest

from opdeck.op_builder import OpBuilder, Operator, Sample

_numbers = itertools.count()


@pytest.fixture
def outside_op(tmp_path, monkeypatch):
    """`calls(generator)` yields each sample's arguments. Gives the operator and its builder."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(tmp_path / "cache"))

    def define(schema, reference, calls, **fields):
        package = f"outside_op_{next(_numbers)}"
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
        importlib.invalidate_caches()
        importlib.import_module(package)

        def samples(generator, quick):
            for call in calls(generator):
                yield call if isinstance(call, Sample) else Sample(operator.name, call)

        fields.setdefault("outputs", lambda x, *rest: x)
        operator = Operator(schema, reference=reference, samples=samples, **fields)
        operators = (operator, *filter(None, [operator.forward]))
        declared = {"NAME": "op", "namespace": package, "operators": operators}
        return operator, type("Builder", (OpBuilder,), {**declared, "__module__": package})()

    return define
