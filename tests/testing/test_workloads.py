"""The calls that the conformance suite times."""

import weakref
from dataclasses import replace

import pytest

from opdeck import get_accelerator
from opdeck.op_builder import all_ops, create_op_builder
from opdeck.testing.conformance import assessment

OPS = {name: builder for name, builder in all_ops().items() if builder.is_built_in()}


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
def test_each_operator_has_a_call_that_it_accepts(builder):
    workload = assessment.workload_of(builder)
    assert workload.keys() == builder.kernel_operators.keys()
    for name, sample in workload.items():
        assert sample.label
        builder.kernel_operators[name].check(*sample.args)


def test_a_lazy_device_is_told_to_run_each_call_while_its_result_is_held(monkeypatch):
    builder = create_op_builder("rotary")
    kernel, results, launched = builder.kernel(), [], []

    def rotate(*args):
        results.append(weakref.ref(result := kernel.functions["rotate"](*args)))
        return result

    def mark_step():
        launched.extend(n for n, result in enumerate(results) if result() is not None)

    monkeypatch.setattr(assessment, "check_kernel", lambda *_: 1)  # only the workload's calls
    monkeypatch.setattr(type(get_accelerator()), "mark_step", lambda _: mark_step())
    watched = replace(kernel, functions={"rotate": rotate}, operators={"rotate": "watched"})
    (row,) = assessment.assess(builder, watched)
    assert row.verdict == "passed" and len(results) > 5
    assert set(launched) == set(range(len(results)))
