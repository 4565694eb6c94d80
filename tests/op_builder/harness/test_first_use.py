"""The check of an outside `backward` in the user's process neither disturbs it nor fails unseen."""

import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from opdeck.op_builder.selection.harness import first_use

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SCHEMA = "f(Tensor x) -> (Tensor y)"


def rows(generator):
    yield (torch.randn(5, 83, generator=generator),)


def ones():
    return torch.ones(5, 83, requires_grad=True)


@pytest.mark.parametrize("what_draws", ["the reference", "the samples"])
def test_the_first_call_in_a_checkpoint_gets_the_right_gradient(outside_op, what_draws):
    """Numbers that the check drew would give the recomputed dropout another mask."""
    if what_draws == "the reference":
        reference, calls = lambda x: x * (torch.rand_like(x) < 0.5), rows
    else:
        reference, calls = torch.clone, lambda _: rows(None)
    f, _ = outside_op(
        SCHEMA, reference, calls, saves=("y",), backward=lambda c, g: {"x": g * (c.y != 0)}
    )
    x = ones()
    (y := checkpoint(lambda x: F.dropout(f(x), 0.5), x, use_reentrant=False)).sum().backward()
    assert torch.equal(x.grad, y)


def seeded_mask(x):
    """It is another in float64."""
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(1), dtype=x.dtype) < 0.5


@pytest.mark.parametrize(
    ("reference", "gradient", "scale"),
    [
        (lambda x: 2 * x, lambda x, grad: (2 * grad + torch.rand_like(grad)).floor(), 1),
        (lambda x: x * seeded_mask(x), lambda x, grad: grad * seeded_mask(x), 1),
        (
            lambda x: F.gelu(x, approximate="tanh"),
            lambda x, grad: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
            1e20,
        ),
    ],
    ids=["rounded at random", "a seeded mask", "torch's own, which overflows"],
)
def test_a_right_backward_does_not_stop_the_program(outside_op, reference, gradient, scale):
    f, _ = outside_op(
        SCHEMA,
        reference,
        lambda generator: [(x * scale,) for (x,) in rows(generator)],
        backward=lambda call, grad: {"x": gradient(call.x, grad)},
    )
    f(x := ones()).sum().backward()
    assert torch.equal(x.grad, gradient(x, torch.ones_like(x)))


def doubles_one_shape(call, grad):
    return {"x": grad * torch.full((3,), 2.0)}


@pytest.mark.parametrize(
    ("reference", "calls", "cause"),
    [
        (lambda x: 2 * x, rows, "must match the size"),
        (lambda x: 2 * x, lambda _: (), "no quick sample"),
        (lambda x: torch.from_numpy(2 * x.numpy()), lambda _: [(torch.ones(3),)], "numpy"),
    ],
)
def test_a_check_that_cannot_run_says_so_once(outside_op, reference, calls, cause):
    f, _ = outside_op(SCHEMA, reference, calls, backward=doubles_one_shape)
    x = torch.ones(3, requires_grad=True)
    with pytest.warns(UserWarning, match=f"f's backward could not be checked .*{cause}"):
        f(x)
    f(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_a_sample_that_raises_does_not_hide_the_next(outside_op):
    calls = [(torch.ones(5),), (torch.ones(3),)]
    f, _ = outside_op(SCHEMA, lambda x: 3 * x, lambda _: calls, backward=doubles_one_shape)
    with pytest.raises(RuntimeError, match="f's backward is not the gradient"):
        f(torch.ones(3, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_steep_gradient_does_not_widen_its_own_tolerance(outside_op, dtype):
    f, _ = outside_op(
        SCHEMA,
        torch.reciprocal,
        lambda generator: [(x.to(dtype),) for (x,) in rows(generator)],
        backward=lambda call, grad: {"x": -2 * grad / call.x**2},
    )
    with pytest.raises(RuntimeError, match="the gradient of x"):
        f(ones())


PACKAGE = """
import torch
from opdeck.op_builder import OpBuilder, Operator, Sample

double = Operator(
    "double(Tensor x) -> Tensor",
    outputs=lambda x: x,
    reference=lambda x: 2 * x,
    backward=lambda call, grad: {"x": 2 * grad},
    samples=lambda generator, quick: [Sample("double", (torch.ones(3),))],
)

class Builder(OpBuilder):
    NAME, namespace, operators = "double", "warming", (double,)

double(torch.ones(3, requires_grad=True))
"""


def test_a_package_may_call_its_op_while_it_is_imported(tmp_path):
    (tmp_path / "warming").mkdir()
    (tmp_path / "warming" / "__init__.py").write_text(PACKAGE)
    command = [sys.executable, "-c", "import warming"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)


def test_a_device_with_no_random_state_is_checked_on_the_host(outside_op):
    """As on XLA. A fake tensor stands in for one on such a device."""
    devices = []

    def backward(call, grad):
        devices.append(grad.device.type)
        return {"x": 2 * grad}

    f, builder = outside_op(SCHEMA, lambda x: 2 * x, rows, backward=backward)
    with FakeTensorMode():
        like = torch.empty(3, device="lazy")
    with patch.object(first_use, "target_for", lambda _: builder.target):
        assert f.check_backward({"x"}, like)
    assert devices == ["cpu"]
