"""`F.linear`, `x @ w.T` and `F.embedding` on a `QuantizedWeight` run on its codes."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import allocated_bytes, native_only, operators, run_python
from torch import nn
from torch.testing import assert_close

from opdeck import ops
from opdeck.graphs.capture import capture
from opdeck.nn import QuantizedWeight
from opdeck.op_builder.checks import ArgumentError

uses_native_kernels = native_only("linear")

PRODUCTS = {
    "F.linear": F.linear,
    "by name": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "@ .T": lambda x, w, b: x @ w.T + b.to(x.dtype),
    "matmul .t()": lambda x, w, b: torch.matmul(x, w.t()) + b.to(x.dtype),
    "transpose": lambda x, w, b: x.matmul(w.transpose(-1, -2)) + b.to(x.dtype),
}
each_product = pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
IDS = torch.tensor([[3, 39]])


def arguments(bits=8):
    weight = QuantizedWeight.from_float(torch.randn(40, 96), bits)
    return torch.randn(3, 96), weight, torch.randn(40)


def kernels(function):
    """Dequantizing runs `weight_rows`."""
    return operators(function) & {"quantized_linear", "transposed_linear", "weight_rows"}


class Tied(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, ids):
        rows = F.embedding(ids, self.weight)
        return F.linear(rows, self.weight) + rows.sin() @ self.weight.T


@each_product
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_product_runs_the_kernel(product, mode):
    x, weight, bias = arguments(4)
    with mode():
        assert kernels(lambda: product(x, weight, bias)) == {"quantized_linear"}
        assert_close(product(x, weight, bias), weight.linear(x, bias))


@each_product
def test_gradients_reach_the_input_and_the_bias(product):
    x, weight, bias = arguments()
    y, grad = product(x.requires_grad_(), weight, bias.requires_grad_()), torch.randn(3, 40)
    assert kernels(lambda: y.backward(grad)) == {"transposed_linear"}
    assert_close((x.grad, bias.grad), (grad @ weight.dequantize(), grad.sum(0)))


def test_autocast_makes_no_copy_of_the_weight():
    x, weight, bias = arguments()
    with torch.autocast("cpu"):
        assert kernels(lambda: F.linear(x, weight, bias)) == {"quantized_linear"}
        assert allocated_bytes(lambda: F.linear(x, weight, bias)) < weight.nbytes
        y = F.linear(x, weight, bias)
        assert y.dtype == torch.bfloat16 and torch.equal(y, weight.linear(x, bias))


@each_product
def test_vmap(product):
    x, weight, bias = arguments()
    mapped = torch.vmap(lambda row: product(row, weight, bias))
    assert_close(mapped(x), weight.linear(x, bias))


@pytest.mark.parametrize("how", ["compile", "export", "strict export"])
def test_a_traced_program_has_the_kernel(how):
    torch.compiler.reset()
    module = Tied(arguments()[1])
    if how == "compile":
        traced = torch.compile(module, fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(module, (IDS,), strict=how != "export").module()
    assert_close(traced(IDS), module(IDS))
    assert "quantized_linear" in operators(lambda: traced(IDS))
    assert allocated_bytes(lambda: traced(IDS)) < 4 * module.weight.numel()


@torch.no_grad()
def test_a_graph_replays_the_kernel():
    module, ids = Tied(arguments()[1]), IDS.clone()
    replay, y = capture(lambda: module(ids), ids.device)
    ids -= 2
    assert allocated_bytes(replay) < 4 * module.weight.numel()
    assert torch.equal(y, module(ids))


def test_a_compiled_module_of_any_class_can_be_moved():
    torch.compiler.reset()
    module = Tied(arguments()[1])
    weight, compiled = module.weight, torch.compile(module, backend="eager")
    compiled(IDS)
    assert module.bfloat16().weight is weight and weight.dtype == torch.bfloat16
    assert torch.equal(compiled(IDS), module(IDS))


def test_its_shape_type_and_device_follow_a_move_and_can_be_compiled():
    def read(w):
        return torch.zeros(w.shape, dtype=w.dtype, device=w.device)

    torch.compiler.reset()
    module, compiled = Tied(arguments()[1]), torch.compile(read, fullgraph=True, backend="eager")
    for target in (torch.float32, torch.half, "meta"):
        for weight in (module.to(target).weight, module.weight.T, module.weight[:16]):
            assert_close(read(weight), torch.zeros_like(weight))
        assert_close(compiled(module.weight), torch.zeros_like(module.weight))


def test_on_sim():
    run_python(
        """
        import torch, torch.nn.functional as F, opdeck
        from torch.utils._python_dispatch import TorchDispatchMode

        class Names(TorchDispatchMode):
            seen = []
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                self.seen.append(func.name())
                return func(*args, **kwargs or {})

        opdeck.get_accelerator()
        weight, x = opdeck.ops.pack_weight(torch.randn(40, 96), 4), torch.randn(3, 96)
        there, x_there, ids = weight.to("sim"), x.to("sim"), torch.tensor([3, 39])
        with Names():
            y = F.linear(x_there, there)
        assert Names.seen == ["opdeck::prepared_linear"], Names.seen
        torch.testing.assert_close(y.cpu(), F.linear(x, weight.dequantize()))
        assert torch.equal(F.embedding(ids.to("sim"), there).cpu(), weight.dequantize()[ids])
        """,
        DS_ACCELERATOR="sim",
    )


def test_what_the_kernel_does_not_take_is_still_right():
    x, weight, _ = arguments()
    values = weight.dequantize()
    assert_close(F.linear(x, weight, torch.ones(1)), weight.linear(x) + 1)
    assert torch.equal(F.linear(weight, x), F.linear(values, x))
    assert torch.equal(F.linear(x, weight[::2]), F.linear(x, values[::2]))
    assert torch.equal(weight.T * 2, values.T * 2) and torch.equal(weight.T.T, values)
    assert torch.equal(copy.deepcopy(nn.Parameter(weight.T)), values.T)
    jagged = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    assert_close(F.linear(jagged, weight).values(), F.linear(x, values))
    with pytest.raises(RuntimeError, match="96 features"):
        F.linear(x[:, 1:], weight)


def test_another_subclass_keeps_its_say():
    class Tagged(torch.Tensor):
        pass

    x, weight, _ = arguments()
    tagged = x.as_subclass(Tagged)
    assert type(F.linear(tagged, weight)) is type(weight * tagged[0]) is Tagged


def test_an_embeddings_options_are_honoured_or_refused():
    weight = arguments()[1]
    values = weight.dequantize()
    for options in ({}, {"padding_idx": -1}, {"scale_grad_by_freq": True, "sparse": True}):
        assert torch.equal(F.embedding(IDS, weight, **options), values[IDS])
        assert allocated_bytes(lambda o=options: F.embedding(IDS, weight, **o)) == 2 * 96 * 4
    with pytest.raises(AssertionError, match="Padding_idx"):
        F.embedding(IDS, weight, padding_idx=40)
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        F.embedding(IDS, weight, max_norm=1.0)
    assert torch.equal(weight, values)


def test_a_wrapper_around_the_embedding_function_runs_once(monkeypatch):
    weight, stock = arguments()[1], F.embedding
    monkeypatch.setattr(F, "embedding", lambda *args, **kwargs: stock(*args, **kwargs) + 1)
    assert torch.equal(F.embedding(IDS, weight), weight.dequantize()[IDS] + 1)


def test_pack_weight_gives_a_quantized_weight():
    x, _, bias = arguments()
    weight = ops.pack_weight(torch.randn(40, 96), 4)
    assert type(weight) is QuantizedWeight
    assert torch.equal(ops.quantized_linear(x, weight, bias), F.linear(x, weight, bias))
    with pytest.raises(ArgumentError, match="must come from pack_weight"):
        ops.quantized_linear(x, weight.dequantize())
    with pytest.raises(ArgumentError, match="bits must be 4 or 8"):
        ops.pack_weight(x, 3)
