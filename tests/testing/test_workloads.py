"""The calls that the conformance suite times."""

import pytest

from opdeck.op_builder import all_ops
from opdeck.testing.conformance.assessment import workload_of

OPS = {name: builder for name, builder in all_ops().items() if builder.is_built_in()}


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
def test_each_operator_has_a_call_that_it_accepts(builder):
    workload = workload_of(builder)
    assert workload.keys() == builder.kernel_operators.keys()
    for name, sample in workload.items():
        assert sample.label
        builder.kernel_operators[name].check(*sample.args)
