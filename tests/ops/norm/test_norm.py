import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import allocated_bytes, native_only
from torch.testing import assert_close

import opdeck
from opdeck.ops import add_layer_norm, add_rms_norm, layer_norm, rms_norm

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
uses_native_kernel = native_only("norm")


def torch_layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def torch_rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


# Ours, torch's, how many tensors are shaped like x, and how many parameters follow.
FORMS = {
    "layer": (layer_norm, torch_layer_norm, 1, 2),
    "rms": (rms_norm, torch_rms_norm, 1, 1),
    "add_layer": (add_layer_norm, lambda x, r, *p: (torch_layer_norm(x + r, *p), x + r), 2, 2),
    "add_rms": (add_rms_norm, lambda x, r, *p: (torch_rms_norm(x + r, *p), x + r), 2, 1),
}
each_form = pytest.mark.parametrize("form", FORMS)
LAYOUTS = {
    "contiguous": lambda t: t,
    "sliced": lambda t: torch.cat([t, t], -1)[..., 1 : t.shape[-1] + 1],
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda t: t[:1].expand_as(t),
}


def arguments(form, shape, dtype=torch.float32):
    _, _, inputs, parameters = FORMS[form]
    shapes = [shape] * inputs + [shape[-1:]] * parameters
    return [torch.randn(s, dtype=dtype) for s in shapes]


def outputs_and_gradients(function, args, grad, trained):
    args = [a.detach().requires_grad_(t) for a, t in zip(args, trained, strict=False)]
    outputs = function(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    live = [output for output in outputs if output.requires_grad]
    torch.autograd.backward(live, [grad.to(outputs[0].dtype)] * len(live))
    return [*outputs, *(a.grad for a in args if a.requires_grad)]


def check_against_float64(form, args, grad, trained=(True,) * 4):
    ours, theirs, inputs, _ = FORMS[form]
    untouched = grad.clone()
    actual = outputs_and_gradients(ours, args, grad, trained)
    wide = [a.double() for a in args]
    if inputs == 2:  # the sum is rounded to the inputs' dtype, as it is without fusion
        wide[1] = (args[0] + args[1]).double() - wide[0]
    expected = outputs_and_gradients(theirs, wide, grad, trained)
    assert torch.equal(grad, untouched)
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype == grad.dtype
        assert_close(got.double(), want, rtol=max(torch.finfo(got.dtype).eps, 1e-5), atol=2e-4)


@each_form
@pytest.mark.parametrize("shape", [(3, 1), (3, 7), (3, 256), (3, 8193), (0, 8), (700, 96)], ids=str)
def test_widths_and_no_rows(form, shape):
    args = arguments(form, shape)
    if shape[-1] == 1:  # keeps 1 / |x|, which scales fp32's rounding in the gradient, modest
        args[0] = args[0].abs() + 4
    check_against_float64(form, args, torch.randn(shape))


@given(
    form=st.sampled_from(list(FORMS)),
    leading=st.lists(st.integers(1, 4), max_size=3),
    width=st.integers(4, 200),
    dtype=st.sampled_from(DTYPES),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    trained=st.tuples(*[st.booleans()] * 4),
)
def test_any_shape_stride_and_frozen_mix(form, leading, width, dtype, layouts, trained):
    torch.manual_seed(width)
    shape = (2, *leading, width)
    args = arguments(form, shape, dtype)
    args[0] = LAYOUTS[layouts[0]](args[0])
    grad = LAYOUTS[layouts[1]](torch.randn(shape, dtype=dtype))
    check_against_float64(form, args, grad, trained)


def test_a_large_mean():
    y = layer_norm(torch.tensor([40000.0, 40001, 40002, 40003]))
    assert_close(y, torch.tensor([-1.342, -0.447, 0.447, 1.342]), atol=1e-3, rtol=0)


def test_a_row_of_millions_stays_accurate():
    x = torch.randn(5_000_001) + 0.5
    assert_close(layer_norm(x), F.layer_norm(x.double(), x.shape).float())


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_weights_beside_half_inputs(dtype, autocast):
    ours, theirs = opdeck.nn.LayerNorm(64), torch.nn.LayerNorm(64)
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    for x in (torch.randn(4, 64, dtype=dtype), torch.randn(4, 64)):
        with torch.autocast("cpu", dtype, enabled=autocast):
            actual, expected = ours(x), theirs(x)
        assert_close(actual, expected)
    ours(x.to(dtype)).sum().backward()
    assert_close(ours.bias.grad, torch.full((64,), 4.0))


def test_a_wider_residual_promotes_as_addition_does():
    x, residual = torch.randn(2, 8, dtype=torch.bfloat16), torch.randn(2, 8)
    assert_close(add_rms_norm(x, residual), (torch_rms_norm(x + residual, None), x + residual))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("shape", [8, (3, 8)], ids=str)
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_modules_are_torchs(name, shape, affine, dtype):
    ours, theirs = (
        getattr(package, name)(shape, elementwise_affine=affine, dtype=dtype)
        for package in (opdeck.nn, torch.nn)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 8, dtype=dtype) / 100  # small, so that eps counts
    assert_close(ours(x), theirs(x))
    with pytest.raises(RuntimeError, match="shape"):
        ours(x[..., :5])


@each_form
def test_second_derivatives_and_function_transforms(form):
    ours, theirs = FORMS[form][:2]
    x, *rest = arguments(form, (3, 10))

    def results(function):
        def loss(x):
            output = function(x, *rest)
            return (output[0] if isinstance(output, tuple) else output).sin().sum()

        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), leaf)
        return second, torch.func.grad(loss)(x), torch.func.jvp(loss, (x,), (x.flip(0),))

    assert_close(results(ours), results(theirs), rtol=1e-4, atol=1e-4)


def test_opcheck_with_gradients():
    x, residual, weight, bias = (a.requires_grad_() for a in arguments("add_layer", (3, 16)))
    torch.library.opcheck(torch.ops.opdeck.norm_forward, (x, weight, None, 1e-5, True))
    torch.library.opcheck(
        torch.ops.opdeck.add_norm_forward, (x, residual, weight, bias, 1e-5, False)
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(2, 4), torch.ones(5)), r"weight must have shape \[4\], not \[5\]"),
        ((torch.ones(2, 4), None, torch.ones(1, 4)), r"bias must have shape \[4\]"),
        ((torch.ones(2, 4, dtype=torch.int32),), "x must be float32"),
        ((torch.tensor(1.0),), "at least one dimension"),
    ],
)
def test_bad_arguments_name_the_cause(args, message):
    with pytest.raises(RuntimeError, match=message):
        layer_norm(*args)


def test_backward_checks_its_statistics():
    x = torch.ones(4, 8)
    with pytest.raises(RuntimeError, match=r"mean and rstd must have shape \[4\]"):
        torch.ops.opdeck.norm_backward(x, None, x, x[:2, 0], x[:, 0], None, 1, False)


@each_form
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_no_temporary_the_size_of_the_input(form, dtype):
    function, _, outputs, _ = FORMS[form]
    args = arguments(form, (256, 512), dtype)
    assert allocated_bytes(lambda: function(*args)) == outputs * args[0].nbytes


def test_backward_allocates_only_its_gradients():
    args = [a.requires_grad_() for a in arguments("layer", (256, 512))]
    y, grad = layer_norm(*args), torch.randn(256, 512)
    assert allocated_bytes(lambda: torch.autograd.grad(y, args, grad)) == sum(
        a.nbytes for a in args
    )
