"""What the ops do on a device that is not the host. Run by test_sim.py."""

import copy
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compact_weights import KINDS, compact_weight
from gpu import hardware_checks
from models import error
from support import operators
from torch.utils._python_dispatch import TorchDispatchMode

from opdeck.nn import QuantizedLinear, TrainableEmbeddingBags
from opdeck.op_builder import KernelFallbackWarning
from opdeck.op_builder.selection.choice import choose_unchecked
from opdeck.op_builder.selection.dispatch import reset_kernels
from opdeck.op_builder.selection.packing import weight_packing
from opdeck.ops import LinearBuilder
from opdeck.ops.linear import gradients, reference
from opdeck.quantization.products import multiply_by_experts, multiply_precisely
from opdeck.quantization.weight import QuantizedWeight, from_matrix, repacked

SIM = "sim:0"
pytestmark = pytest.mark.usefixtures("accelerator")
each_packing = pytest.mark.parametrize("packing", ["tiles", "planes", "rows"])
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


class ProductTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm):
            self.seen.add(args[-1].dtype)
        return func(*args, **(kwargs or {}))


def input_gradient(product, x, grad):
    """And the dtypes of the matrix products that gave it."""
    y = product(x := x.to(SIM).requires_grad_())
    grad = grad.to(SIM)
    with ProductTypes() as products, hardware_checks.refusing_waits():
        y.backward(grad)
    return x.grad.cpu(), products.seen


@each_packing
@each_half
@pytest.mark.parametrize("piece", [64 * 40, 64 * 16], ids=["whole", "in pieces"])
def test_a_layers_backward_pass_is_in_the_gradients_dtype(monkeypatch, packing, dtype, piece):
    monkeypatch.setattr(gradients, "_PIECE", piece)
    weight = QuantizedWeight.from_float(torch.randn(40, 64), bits=4)
    x, grad = torch.randn(2, 3, 64, dtype=dtype), 50 * torch.randn(2, 3, 40, dtype=dtype)
    actual, seen = input_gradient(repacked(weight, torch.device(SIM), packing).linear, x, grad)
    assert seen == {dtype} == {actual.dtype}
    assert error(actual, grad.double() @ weight.dequantize().double()) < torch.finfo(dtype).eps


@each_packing
@each_half
def test_the_experts_backward_pass_is_in_the_gradients_dtype(packing, dtype):
    stack = QuantizedWeight.from_float(torch.randn(3, 40, 64), bits=8)
    moved, choices = repacked(stack, torch.device(SIM), packing), torch.randint(3, (5, 2))
    x, grad = torch.randn(5, 1, 64, dtype=dtype), torch.randn(5, 2, 40, dtype=dtype)
    actual, seen = input_gradient(lambda x: multiply_by_experts(x, moved, choices.to(SIM)), x, grad)
    expected = torch.einsum("tco,tcoi->ti", grad.double(), stack.dequantize().double()[choices])
    assert seen == {dtype} and error(actual[:, 0], expected) < torch.finfo(dtype).eps


def test_pieces_that_cancel_do_not_overflow_in_fp16_and_a_scaler_sees_those_that_do(monkeypatch):
    monkeypatch.setattr(gradients, "_PIECE", 16 * 32)
    weight = QuantizedWeight.from_float(torch.ones(32, 32)).to(SIM)
    grad = torch.full((3, 32), 30000.0, dtype=torch.float16)
    grad[0, 16:], grad[0, 0] = -30000, 0
    grad[2], grad[2, 5] = 0, torch.inf
    actual, _ = input_gradient(weight.linear, torch.ones_like(grad), grad)
    # Each piece is rounded to fp16, at 16 times the size of the total.
    torch.testing.assert_close(actual[0], grad[0, 16:].repeat(2), rtol=16 * 2**-10, atol=0)
    assert not actual[1:].isfinite().any()


def packing_on(accelerator, name, **changes):
    return weight_packing(LinearBuilder(replace(accelerator.op_target(), name=name, **changes)))


def test_a_triton_that_cannot_import_the_kernels_gets_no_planes(accelerator, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("opdeck.ops.linear.triton")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton.language.target_info", None)  # as in Triton 3.4
    monkeypatch.setattr("triton.__version__", "3.4.0")
    with pytest.warns(KernelFallbackWarning, match=r"needs Triton 3\.6 or later, not 3\.4"):
        assert packing_on(accelerator, "old-triton", technologies=("triton",)) == "rows"


def test_a_triton_that_cannot_launch_gets_no_planes(accelerator, monkeypatch):
    from triton.runtime import driver

    def start_driver(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(type(driver), "active", property(start_driver))
    with pytest.warns(KernelFallbackWarning, match="Failed to find C compiler"):
        assert packing_on(accelerator, "no-compiler", technologies=("triton",)) == "rows"


def test_a_backends_own_product_gets_tiles_only_if_it_is_right(accelerator):
    def wrong(*args):
        return reference.quantized_linear(*args) + 1

    def packing(name, product):
        return packing_on(accelerator, name, kernels={"linear": {"quantized_linear": product}})

    assert packing("right", reference.quantized_linear) == "tiles"
    with pytest.warns(KernelFallbackWarning, match="disagrees"):
        assert packing("wrong", wrong) == "rows"


VENDORS = {
    "prepared": (),
    "tiles": ("quantized_linear", "expert_linear", "weight_rows"),
    "planes": ("planar_linear", "planar_experts", "planar_rows"),
    "compact": ("quantized_linear", "compact_device_linear", "compact_device_experts"),
}


@pytest.fixture(params=VENDORS)
def holder(request, accelerator, monkeypatch):
    """The device has a vendor's kernels for these operators, and no others."""
    if names := VENDORS[request.param]:
        own = {name: getattr(reference, name) for name in names}
        monkeypatch.setattr(accelerator, "kernels", {"linear": own})
        monkeypatch.setattr(accelerator, "weight_packing", {"planes": "planes"}.get(request.param))
        # Checking those against themselves would take most of the time.
        reset_kernels(), choose_unchecked(LinearBuilder(accelerator.op_target()))
    yield request.param
    monkeypatch.undo(), reset_kernels()


@pytest.mark.parametrize("kind", [*KINDS, "ragged"])
def test_a_compact_weight_runs_on_what_the_device_has_and_comes_back(holder, kind):
    weight = compact_weight(kind)
    moved, exact, width = weight.to(SIM), weight.dequantize(), weight.shape[1]
    holder = "prepared" if holder == "planes" and weight.group_size == 16 else holder
    assert moved.packing == weight.packing + f" as {holder}" * (holder != "compact")
    assert moved.cpu().packing == weight.packing and torch.equal(moved.cpu().packed, weight.packed)
    assert torch.equal(moved.dequantize().cpu(), exact)

    x, bias = torch.randn(3, width), torch.randn(37)
    on_device = (x.to(SIM).requires_grad_(), moved, bias.to(SIM))
    with hardware_checks.refusing_waits():
        (y := F.linear(*on_device)).sum().backward()
    product = {"prepared": "widened_linear", "compact": "compact_device_linear"}.get(holder)
    used = " ".join(operators(lambda: F.linear(*on_device)))
    assert (product or VENDORS[holder][0]) in used
    expected = x.double() @ exact.double().T + bias
    assert error(y.cpu(), expected) < (1e-6 if holder == "prepared" else 1 / 127)
    assert error(on_device[0].grad.cpu(), exact.sum(0).expand_as(x)) < 1e-6
    assert error(multiply_precisely(*on_device).cpu(), expected) < 1 / 127**2
    if holder != "tiles":  # a 16-bit input is not rounded to int8
        halves = x.half()
        y = multiply_precisely(halves.to(SIM), moved, None)
        assert error(y.cpu(), halves.double() @ exact.double().T) < 2**-10


@pytest.mark.parametrize("kind", ["Q5_K", "IQ4_XS"])
def test_compact_experts_run_there_too(holder, kind):
    stack = torch.stack([compact_weight(kind, seed) for seed in range(3)])
    moved = stack.to(SIM)
    assert torch.equal(moved.cpu().packed, stack.packed) and torch.equal(moved[1].cpu(), stack[1])
    for tokens in (1, 5):
        x, choices = torch.randn(tokens, 1, 320), torch.randint(3, (tokens, 2))
        y = multiply_by_experts(x.to(SIM), moved, choices.to(SIM))
        expected = (stack.dequantize()[choices] @ x[..., None])[..., 0]
        assert error(y.cpu(), expected) < (1e-6 if holder == "prepared" else 1 / 127)


@pytest.mark.parametrize("part", ["order", "divisor"])
def test_a_compact_weight_with_a_number_for_each_column_is_held_too(holder, part):
    numbers = torch.randperm(320) if part == "order" else 0.5 + torch.rand(320)
    weight = from_matrix(compact_weight("Q4_K").matrix.with_columns(part, numbers), torch.float32)
    moved, x = weight.to(SIM), torch.randn(3, 320)
    assert moved.packing == weight.packing + f" as {holder}" * (holder != "compact")
    assert moved.shape == weight.shape and torch.equal(moved.dequantize().cpu(), weight)
    assert error(moved.linear(x.to(SIM)).cpu(), x @ weight.dequantize().T) < 1 / 127
    assert moved.cpu().packing == weight.packing and torch.equal(moved.cpu().packed, weight.packed)


def test_a_compact_weight_there_is_sliced_stored_and_written(holder):
    weight, other = compact_weight("Q5_K"), compact_weight("Q5_K", seed=1)
    layer, x = QuantizedLinear(320, 37, bias=False, device=SIM), torch.randn(2, 320).to(SIM)
    layer.weight = torch.nn.Parameter(weight.to(SIM))
    assert torch.equal(layer.weight[16:32].cpu(), weight[16:32])
    assert torch.equal(layer.state_dict()["packed"].cpu(), weight.packed)
    layer.weight.copy_(other)
    assert torch.equal(copy.deepcopy(layer).cpu().weight.packed, other.packed)
    assert torch.equal(layer(x), F.linear(x, other.to(SIM)))


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "IQ4_XS", "MXFP4"])
def test_4_bit_codes_stay_in_4_bits_where_nothing_needs_more(kind):
    moved = compact_weight(kind, dtype=torch.bfloat16).to(SIM)
    assert moved.nbytes * 8 <= 5.75 * moved.numel()


def test_embedding_training_neither_waits_nor_breaks_a_capture():
    hardware_checks.test_a_wait_would_be_noticed()
    hardware_checks.test_the_host_does_not_wait_for_it("embedding_training")
    hardware_checks.test_a_graph_replays_it("embedding_training")


def test_a_graph_holds_a_whole_step_of_trainable_tables(accelerator):
    eager = TrainableEmbeddingBags([(9, 8), (5, 4)], optimizer="adam", device=SIM)
    graphed, graph = copy.deepcopy(eager), accelerator.create_graph()
    indices, offsets = torch.tensor([8, 1, 1, 4], device=SIM), torch.tensor([0, 3, 4], device=SIM)
    with accelerator.capture_to_graph(graph):
        graphed(indices, offsets).square().sum().backward()
    for _ in range(2):
        eager(indices, offsets).square().sum().backward()
        accelerator.replay_graph(graph)
        indices -= 1
    assert graphed.steps == 2
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="out of range"):
        accelerator.replay_graph(graph)
