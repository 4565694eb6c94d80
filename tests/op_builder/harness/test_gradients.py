"""An operator's `backward` is held to the gradient of its reference."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from opdeck.op_builder import Operator, all_ops, check_kernel, create_op_builder
from opdeck.op_builder.checks import Output
from opdeck.op_builder.selection.harness import check_gradients, samples_of
from opdeck.op_builder.selection.technologies import reference_kernel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PRODUCT = "product(Tensor x, Tensor weight) -> Tensor"


def pairs(generator, dtypes=(torch.float32, torch.bfloat16, torch.float16)):
    for dtype in dtypes:
        yield tuple(torch.randn(2, 4, 5, generator=generator).to(dtype))


def singles(generator):
    return (pair[:1] for pair in pairs(generator))


def right(call, grad):
    return {"x": grad * call.weight, "weight": grad * call.x}


def leaves(count):
    return [torch.randn(3, requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["check_kernel", "eager", "compiled"])
def test_a_backward_that_gives_3_for_2_x_is_caught(outside_op, how, dtype):
    double, builder = outside_op(
        "double(Tensor x) -> Tensor",
        lambda x: 2 * x,
        lambda generator: (pair[:1] for pair in pairs(generator, [dtype])),
        backward=lambda call, grad: {"x": 3 * grad},
    )
    assert double(torch.ones(1)).item() == 2  # inference does not depend on it
    with pytest.raises(Exception, match=r"the gradient of x \(asked for x\) is .* tolerance"):
        if how == "check_kernel":
            check_kernel(builder)
        else:
            compiled = torch.compile(lambda x: double(x), fullgraph=True, backend="aot_eager")
            (double if how == "eager" else compiled)(*leaves(1))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda c, g: {"x": g * c.weight, "wieght": g * c.x}, "'wieght', .*Did you mean 'weight'"),
        (lambda c, g: {"x": g * c.weight}, "gives no gradient for 'weight'"),
        (lambda c, g: {"x": g * c.wieght}, "reads 'wieght', .*Did you mean 'weight'"),
        (lambda c, g: (g * c.weight, g * c.x), "must return a dict by name, not a tuple"),
    ],
)
def test_a_misspelt_or_missing_name_is_an_error(outside_op, backward, message):
    product, builder = outside_op(PRODUCT, torch.mul, pairs, backward=backward)
    with pytest.raises(AssertionError, match=message):
        check_kernel(builder)
    with pytest.raises(RuntimeError, match=message):
        product(*leaves(2))
    product.check_backward = None  # as if no sample took this branch
    y = product(*leaves(2))
    with pytest.raises(RuntimeError, match=message):
        y.sum().backward()


def test_a_tensor_that_was_not_saved_is_named(outside_op):
    _, builder = outside_op(PRODUCT, torch.mul, pairs, backward=right, saves=("x",))
    with pytest.raises(AssertionError, match="reads 'weight', which is not in its `saves`"):
        check_kernel(builder)


@pytest.mark.parametrize(
    ("saves", "message"),
    [(("wieght",), "saves 'wieght', .*Did you mean 'weight'"), ("weight", "must be a tuple")],
)
def test_a_wrong_name_in_saves_is_refused_at_once(saves, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Operator(PRODUCT, outputs=torch.mul, reference=torch.mul, backward=right, saves=saves)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda c, g: {**right(c, g), "weight": None}, r"weight \(asked for weight, x\) is 0"),
        (lambda c, g: right(c, g * ("x" in c.needs)), r"weight \(asked for weight\) is -?0"),
        (lambda c, g: right(c, torch.ones_like(g)), "the gradient of x"),
        (lambda c, g: right(c, g.as_strided(g.shape, c.x.stride())), "the gradient of x"),
        (lambda c, g: {"weight": g * c.x, "x": g.mul_(c.weight)}, "read-only grad"),
        (lambda c, g: {**right(c, g), "x": g.T}, r"x is float32 \[5, 4\], not float32 \[4, 5\]"),
        (lambda c, g: right(c, g * 1.001), "the gradient of x"),
    ],
)
def test_a_wrong_gradient_is_found(outside_op, backward, message):
    _, builder = outside_op(PRODUCT, torch.mul, pairs, backward=backward)
    with pytest.raises(AssertionError, match=message):
        check_kernel(builder)


def tanh_backward(call, grad):
    return {"x": grad * (1 - call.y * call.y)}


def norm(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def norm_backward(call, grad):
    scale = call.x.square().mean(-1, keepdim=True).rsqrt()
    return {"x": (grad - call.y * (grad * call.y).mean(-1, keepdim=True)) * scale}


@pytest.mark.parametrize(
    ("reference", "backward"),
    [
        (lambda x: (4 * x).tanh() / 4, lambda c, g: {"x": g * (1 - (4 * c.y) ** 2)}),
        (torch.tanh, tanh_backward),
        (torch.relu, lambda call, grad: {"x": grad * (call.x >= 0)}),
        (lambda x: x.softmax(-1), lambda c, g: {"x": c.y * (g - (g * c.y).sum(-1, keepdim=True))}),
        (norm, norm_backward),
    ],
    ids=["saturating", "tanh", "the other side of a kink", "softmax", "norm"],
)
def test_an_honest_backward_in_its_inputs_dtype_passes(outside_op, reference, backward):
    def calls(generator):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for shape in ((300, 2), (40, 83)):
                x = 3 * torch.randn(shape, generator=generator)
                yield (x.index_fill(1, torch.tensor(0), 0).to(dtype),)

    schema = "f(Tensor x) -> (Tensor y)"
    f, builder = outside_op(schema, reference, calls, backward=backward, saves=("x", "y"))
    assert check_kernel(builder) == 6
    assert f(*leaves(1)).requires_grad


def test_a_straight_through_gradient_stays_allowed(outside_op):
    rounded, builder = outside_op(
        "rounded(Tensor x) -> Tensor", torch.round, singles, backward=lambda _, grad: {"x": grad}
    )
    (x,) = leaves(1)
    rounded(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]
    with pytest.warns(UserWarning, match="rounded's backward is unchecked"):
        check_kernel(builder)


def test_a_random_operator_is_not_mistaken_for_a_wrong_one(outside_op):
    dropout, _ = outside_op(
        "dropout(Tensor x) -> (Tensor y)",
        lambda x: x * (torch.rand_like(x) < 0.5),
        singles,
        saves=("y",),
        backward=lambda call, grad: {"x": grad * (call.y != 0)},
    )
    x = torch.ones(20, requires_grad=True)
    (y := dropout(x)).sum().backward()
    assert torch.equal(x.grad, y)


def test_only_the_gradients_that_a_call_needs_are_checked_and_only_once(outside_op):
    asked = []

    def backward(call, grad):
        asked.append(call.needs)
        return {"x": grad * call.weight}

    product, _ = outside_op(PRODUCT, torch.mul, pairs, backward=backward)
    (x,), weight, state = leaves(1), torch.randn(3), torch.get_rng_state()
    with torch.autocast("cpu"):
        checkpoint(product, x, weight, use_reentrant=False).sum().backward()
    assert asked == [{"x"}] * 2  # the fp32 sample, and the call
    product(x, weight).sum().backward()
    assert len(asked) == 3
    assert torch.equal(x.grad, 2 * weight) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.timeout(60)
def test_a_compiled_backward_is_checked_during_a_compilation(outside_op):
    triple = torch.compile(lambda grad: 3 * grad, backend="eager")
    double, _ = outside_op(
        "double(Tensor x) -> Tensor",
        lambda x: 2 * x,
        singles,
        backward=lambda _, g: {"x": triple(g)},
    )
    with pytest.raises(Exception, match="the gradient of x"):
        torch.compile(lambda x: double(x), fullgraph=True, backend="aot_eager")(*leaves(1))


@pytest.mark.parametrize("compiled", [False, True])
def test_lists_get_their_gradients(outside_op, compiled):
    def reference(xs, weight, alpha):
        return [x * weight * alpha for x in xs]

    def backward(call, grads):
        grads = [torch.zeros_like(call.weight) if grad is None else grad for grad in grads]
        weight = sum(grad * x for grad, x in zip(grads, call.xs, strict=True)) * call.alpha
        return {"xs": reference(grads, call.weight, call.alpha), "weight": weight}

    scale, builder = outside_op(
        "scale(Tensor[] xs, Tensor weight, float alpha) -> Tensor[]",
        reference,
        lambda generator: (([x, -2 * x], weight, 0.3) for x, weight in pairs(generator)),
        outputs=lambda xs, weight, alpha: xs,
        backward=backward,
    )
    assert check_kernel(builder) == 3

    def loss(function, first, second, weight):
        return sum(y.square().sum() for y in function([first, second], weight, 2.0))

    inputs = leaves(3)
    ours = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    found = torch.autograd.grad(ours(scale, *inputs), inputs)
    torch.testing.assert_close(found, torch.autograd.grad(loss(reference, *inputs), inputs))


def test_each_result_is_differentiated_alone(outside_op):
    def backward(call, first, second):
        return {"x": None if first is None else first + (0 if second is None else 2 * second)}

    _, builder = outside_op(
        "fork(Tensor x) -> (Tensor, Tensor)",
        lambda x: (x.clone(), 2 * x),
        singles,
        outputs=lambda x: (x, x),
        backward=backward,
    )
    with pytest.raises(AssertionError, match="from result 1 alone"):
        check_kernel(builder)


def test_a_forward_twin_must_give_the_operators_results(outside_op):
    twin = Operator(
        "exp_forward(Tensor x) -> (Tensor y, Tensor slope)",
        outputs=lambda x: [Output(x.shape, x.dtype)] * 2,
        reference=lambda x: (x.expm1(), x.exp()),
    )
    _, builder = outside_op(
        "exp(Tensor x) -> Tensor",
        torch.exp,
        singles,
        forward=twin,
        saves=("slope",),
        backward=lambda call, grad: {"x": grad * call.slope},
    )
    with pytest.raises(AssertionError, match="exp on a sample, through exp_forward: result 0"):
        check_kernel(builder)


def test_backward_runs_on_the_kernel_under_test():
    builder = create_op_builder("norm")
    kernel = builder.kernel()

    def doubled(*args):
        return [2 * grad for grad in kernel.functions["norm_backward"](*args)]

    sample = next(s for s in samples_of(builder, quick=True) if s.operator == "norm")
    wrong = replace(kernel, functions={**kernel.functions, "norm_backward": doubled})
    with pytest.raises(AssertionError, match="the gradient of x"):
        check_gradients(builder, wrong, sample)


def test_every_built_in_gradient_is_compared():
    compared = {}
    for builder in filter(lambda builder: builder.is_built_in(), all_ops().values()):
        with_backward = [name for name, op in builder.kernel_operators.items() if op.backward]
        for sample in samples_of(builder, quick=True) if with_backward else ():
            if sample.operator in with_backward:
                names = check_gradients(builder, reference_kernel(builder), sample)
                compared.setdefault(sample.operator, set()).update(names)
    assert compared == {
        "norm": {"x", "weight", "bias"},
        "add_norm": {"x", "residual", "weight", "bias"},
        "fake_quantize": {"x"},
        "quantized_linear": {"x", "bias"},
        "planar_linear": {"x", "bias"},
        "expert_linear": {"x"},
        "planar_experts": {"x"},
        "compact_linear": {"x", "bias"},
        "compact_device_linear": {"x", "bias"},
        "per_token_linear": {"x", "bias"},
        "compact_experts": {"x"},
        "compact_device_experts": {"x"},
    }
