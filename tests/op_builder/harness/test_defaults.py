"""An operator whose schema has defaults, which torch's dispatcher leaves out of a call."""

import pytest
import torch

from opdeck.op_builder import check_kernel


def calls(generator):
    x, bias = torch.randn(2, 5, generator=generator)
    return [(x, None, 2.0), (x, bias, 2.0), (x, bias, 0.5)]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("bias", [None, torch.ones(3)])
def test_a_call_may_give_an_argument_its_default(outside_op, compiled, bias):
    scale, builder = outside_op(
        "scale(Tensor x, Tensor? bias=None, float alpha=2.0) -> Tensor",
        lambda x, bias, alpha: x * alpha + (0 if bias is None else bias),
        calls,
        backward=lambda call, grad: {"x": grad * call.alpha, "bias": grad},
    )
    assert check_kernel(builder) == 3

    def call(x):
        return scale(x, bias, 2.0)

    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    x = torch.ones(3, requires_grad=True)
    assert call(x.detach()).tolist() == [2 if bias is None else 3] * 3
    call(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_an_operator_that_writes_may_have_a_default(outside_op):
    def reference(x, by):
        x.add_(by)

    shift, _ = outside_op(
        "shift_(Tensor(a!) x, float by=1.0) -> ()", reference, lambda _: (), outputs=lambda *_: None
    )
    x = torch.zeros(2)
    shift(x, 1.0)
    torch.func.functionalize(lambda x: shift(x, 1.0))(x)
    assert x.tolist() == [2, 2]
