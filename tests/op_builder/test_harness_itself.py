"""The harness must fail what is wrong."""

import pytest
import torch

from opdeck.op_builder import Kernel, check_kernel, create_op_builder
from opdeck.ops.norm import reference as norm
from opdeck.ops.quantizer import reference as quantizer


def spoil_last(y, value):
    y.view(-1)[-1:] = value
    return y


@pytest.mark.parametrize(
    ("op", "operator", "function", "message"),
    [
        ("norm", "norm", lambda *a: norm.norm(*a) * 1.0001, "result 0 is"),
        ("norm", "norm", lambda *a: spoil_last(norm.norm(*a), torch.nan), "result 0 is nan"),
        ("norm", "norm", lambda *a: norm.norm(*a).float(), "the results are"),
        (
            "norm",
            "norm",
            lambda x, *a: norm.norm(x.as_strided(x.shape, x.contiguous().stride()), *a),
            "sliced",
        ),
        ("quantizer", "encode", lambda *a: spoil_last(quantizer.encode(*a), 0), "result 0 is 0"),
        ("quantizer", "fake_quantize_", lambda *a: None, "result 0 is"),
    ],
)
def test_a_fault_is_found(op, operator, function, message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(create_op_builder(op), Kernel("faulty", {operator: function}))
