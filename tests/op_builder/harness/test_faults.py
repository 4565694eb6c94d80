"""The harness must fail what is wrong."""

import dataclasses

import pytest
import torch

import opdeck
from opdeck.op_builder import Kernel, check_kernel, create_op_builder
from opdeck.op_builder.checks import ArgumentError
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
        ("quantizer", "fake_quantize_", lambda *a: None, r"result 0 \(x\) is"),
    ],
)
def test_a_fault_is_found(op, operator, function, message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(create_op_builder(op), Kernel("faulty", {operator: function}))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (TypeError("no"), "raises TypeError"),
        (ArgumentError("opdeck: no"), "opdeck: no"),
        (None, "raises nothing"),
    ],
)
def test_a_native_kernel_that_refuses_otherwise_is_found(error, message):
    builder = create_op_builder("activation")
    kernel = builder.kernel()

    def gated_silu(x):
        if x.is_floating_point():
            return kernel.functions["gated_silu"](x)
        if error:
            raise error

    with pytest.raises(AssertionError, match=f"gated_silu on a bad x: .*{message}"):
        check_kernel(builder, dataclasses.replace(kernel, functions={"gated_silu": gated_silu}))


@pytest.mark.parametrize("kind", [RuntimeError, TypeError, ValueError])
def test_a_refusal_is_caught_as_every_type_that_a_release_raised(kind):
    for function in (opdeck.ops.quantize, opdeck.ops.layer_norm, opdeck.ops.gated_silu):
        with pytest.raises(kind, match="x must be float32, bfloat16 or float16, not int64"):
            function(torch.arange(4))


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: x.view(torch.int32), "views torch.float32 as torch.int32"),
        (lambda x: x + x.data_ptr(), "takes a pointer"),
        (lambda x: x[x > 0], "nonzero"),
        (lambda x: x if x.sum() > 0 else -x, "item"),
        (lambda x: x.cpu(), "copy out of meta"),
        (lambda x: x.long() // 3, "divides integers"),
        (lambda x: x.long() >> x.long(), "shifts right by a tensor"),
        (lambda x: torch.where(x > 0, x.half(), x), "mixes"),
    ],
)
def test_a_reference_that_is_not_portable_is_found(monkeypatch, reference, message):
    builder = create_op_builder("activation")
    monkeypatch.setattr(builder.kernel_operators["gated_silu"], "reference", reference)
    with pytest.raises(AssertionError, match=f"not portable: .*{message}"):
        check_kernel(builder, Kernel("none", {}))
