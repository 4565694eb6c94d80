"""What the contract says of results besides their values, and the text of a failure."""

import re

import pytest
import torch

import opdeck
from opdeck.op_builder import Kernel, Sample, check_kernel, create_op_builder
from opdeck.op_builder.selection.harness import check_sample
from opdeck.ops.activation.reference import gelu


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, x.clone()), "result 0 shares its memory with x"),
        (lambda x: (x.clone(),) * 2, "result 1 shares its memory with result 0"),
        (lambda x: (x.clone(), x.T.contiguous().T), "result 1 is not contiguous"),
        (lambda x: (x.clone(), x.to("meta")), "result 1 is on meta, not on cpu"),
        (lambda x: (x.clone(), x.clone(), x.zero_())[:2], "read-only x is 0"),
        (lambda x: x.clone(), r"the results are \(float32 \[2, 3\]\), not"),
    ],
)
def test_results_are_fresh_and_contiguous(outside_op, function, message):
    def twice(x):
        return x.clone(), x.clone()

    _, builder = outside_op("twice(Tensor x) -> (Tensor, Tensor)", twice, lambda _: ())
    sample = Sample("twice", (torch.randn(2, 3),))
    check_sample(builder, Kernel("acme", {"twice": twice}), sample)
    with pytest.raises(AssertionError, match=message):
        check_sample(builder, Kernel("acme", {"twice": function}), sample)


@pytest.mark.parametrize("view", [slice(None, 4), slice(None, None, 2)])
def test_nothing_is_written_outside_a_view(outside_op, view):
    def clear(x):
        x.zero_()

    def clear_too_much(x):
        clear(x.as_strided((7,), (1,)))

    _, builder = outside_op("clear_(Tensor(a!) x) -> ()", clear, lambda _: ())
    sample = Sample("clear_", (torch.randn(8)[view],))
    check_sample(builder, Kernel("acme", {"clear_": clear}), sample)
    with pytest.raises(AssertionError, match="the storage outside the view x is 0"):
        check_sample(builder, Kernel("acme", {"clear_": clear_too_much}), sample)


def test_a_failure_shows_the_worst_value_and_each_argument(outside_op):
    schema = "shift(Tensor x, Tensor[] more, Tensor? bias, float by) -> Tensor"
    _, builder = outside_op(schema, lambda x, more, bias, by: x + by, lambda _: ())
    x = torch.tensor([9.0, 1.0, 2.0, 1000.0, torch.nan])[1:]
    kernel = Kernel("acme", {"shift": lambda x, *_: x + torch.tensor([1.25, 3, 5, 0])})
    with pytest.raises(AssertionError) as failure:
        check_sample(builder, kernel, Sample("shift", (x, [x[:1].half()] * 5, None, 1.0), "four"))
    first, *rest = str(failure.value).splitlines()
    assert re.fullmatch(
        r"shift on four: result 0 is 5 at \[1\], not 3: off by 2 where the tolerance is "
        r"3\.\d+e-05 \(the worst of 3 wrong values in 4\)",
        first,
    )
    assert rest == [
        "  x: float32 [4], strides [1], offset 1, from 1 to 1000, 1 NaN",
        *(f"  more[{index}]: float16 [1], strides [1], from 1 to 1" for index in range(3)),
        "  more[3:]: 2 more",
        "  bias: None",
        "  by: 1.0",
    ]


@pytest.mark.parametrize("quick", [True, False])
def test_a_failure_says_how_to_get_its_sample(quick):
    seen = []

    def wrong_in_bf16(x):
        seen.append(x)
        return gelu(x).contiguous() + (x.dtype is torch.bfloat16)

    with pytest.raises(AssertionError) as failure:
        kernel = Kernel("acme", {"gelu": wrong_in_bf16})
        check_kernel(create_op_builder("activation"), kernel, quick=quick)
    sample = eval(str(failure.value).partition("The sample is ")[2], {"opdeck": opdeck})
    assert sample.operator == "gelu"
    torch.testing.assert_close(sample.args[0], seen[-1], rtol=0, atol=0, equal_nan=True)
