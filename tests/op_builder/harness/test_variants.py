"""A kernel cannot ignore an argument that an outside op's samples hold constant."""

import pytest
import torch

from opdeck.op_builder import Kernel, Sample, check_kernel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SCHEMA = "mix(Tensor x, float eps, bool negate, int shift) -> Tensor"


def mix(x, eps, negate, shift):
    return (x * (x.square().mean() + eps).rsqrt()).roll(shift) * (-1 if negate else 1)


def one_call(generator):
    yield torch.randn(9, generator=generator), 1e-8, False, 1


@pytest.mark.parametrize(
    ("function", "quick", "change"),
    [
        (lambda x, eps, *rest: mix(x, 0.0, *rest), True, "eps=0.375"),
        (lambda x, eps, negate, shift: mix(x, eps, False, shift), True, "negate=True"),
        (lambda x, eps, negate, shift: mix(x, eps, negate, 1), False, "shift=2"),
    ],
)
def test_an_ignored_scalar_is_found(outside_op, function, quick, change):
    _, builder = outside_op(SCHEMA, mix, one_call)
    assert check_kernel(builder, Kernel("acme", {"mix": mix}), quick=quick) == 1
    with pytest.raises(AssertionError, match=f"mix on a sample, with {change}: result 0"):
        check_kernel(builder, Kernel("acme", {"mix": function}), quick=quick)


def test_a_kernel_may_refuse_a_new_value(outside_op):
    def unsigned(x, eps, negate, shift):
        assert not negate
        return mix(x, eps, negate, shift)

    _, builder = outside_op(SCHEMA, mix, one_call)
    with pytest.warns(UserWarning, match="mix's samples never vary negate, so a kernel"):
        assert check_kernel(builder, Kernel("acme", {"mix": unsigned})) == 1


def test_a_value_outside_the_references_domain_is_not_tried(outside_op):
    def root(x, floor):
        return (x + floor).sqrt()

    schema, calls = "root(Tensor x, float floor) -> Tensor", [(torch.tensor([-9.0]), 10.0)]
    _, builder = outside_op(schema, root, lambda _: calls)
    kernel = Kernel("acme", {"root": lambda x, floor: (x + floor).abs().sqrt()})
    with pytest.warns(UserWarning, match="never vary floor"):
        check_kernel(builder, kernel)


def test_what_cannot_be_varied_is_named(outside_op):
    def calls(generator):
        for alpha in (1.0, 2.0):
            yield Sample("scale", (torch.ones(3), None, "up", alpha, 2.0), oracle=lambda *a: a[0])

    schema = "scale(Tensor x, Tensor? bias, str mode, float alpha, float beta) -> Tensor"
    _, builder = outside_op(schema, lambda x, bias, mode, alpha, beta: x * beta / 2, calls)
    with pytest.warns(UserWarning, match="never vary bias, mode, beta,") as caught:
        check_kernel(builder, Kernel("acme", {"scale": lambda x, *rest: x.clone()}))
    assert caught[0].filename == __file__
