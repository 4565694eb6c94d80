"""Run by test_lazy_plugin.py, with the backend in lazy_plugin/ chosen by its entry point's name."""

import copy
from dataclasses import replace

import pytest
import torch
from backends import empty_places
from backends.moved_layers import assert_as_its_float_twin, assert_as_on_the_cpu
from compact_weights import compact_layer
from decoding import GRAPH, generate
from models import error
from support import operators
from torch._lazy import metrics

import opdeck
from opdeck._utils import devices
from opdeck._utils.bits import bit_cast, force_rounding
from opdeck.graphs.guards import trace
from opdeck.inject import execution_path
from opdeck.inject.quantize.probing import Prober
from opdeck.nn import QuantizedLinear
from opdeck.op_builder import KernelFallbackWarning, all_ops, check_kernel
from opdeck.ops.linear.packings import packed_products
from opdeck.optim import FusedAdamW

LAZY = "lazy:0"


@pytest.fixture
def declare(accelerator, monkeypatch):
    """Changes the backend's traits for one test."""
    assert (accelerator.name, type(accelerator).__module__) == ("torchscript", "opdeck_lazy")
    return lambda **changes: monkeypatch.setattr(
        accelerator, "traits", replace(accelerator.traits, **changes)
    )


# The other optimizers share Lion's code for writing, and each takes seconds here.
@pytest.mark.parametrize("op", sorted(set(all_ops()) - {"adagrad", "adam", "lamb"}))
def test_an_op_passes_its_quick_samples(accelerator, op):
    builder = accelerator.create_op_builder(op)
    assert builder.kernel().name == "reference"
    assert check_kernel(builder, quick=True) > 0


def test_an_op_that_is_defined_after_the_backend_started():
    import outside_op

    x = torch.zeros(4, device=LAZY)
    assert outside_op.bumped(x).tolist() == [0, 1, 1, 1] and x.tolist() == [0] * 4
    outside_op.bump_(x[1:])
    assert x.tolist() == [0, 0, 1, 1]


def test_training_follows_the_cpu_with_no_new_program(accelerator):
    start = torch.nn.Sequential(torch.nn.Linear(16, 16), opdeck.nn.RMSNorm(16))
    x, weights = torch.randn(4, 16), {}
    for device in ("cpu", LAZY):
        model, batch, compiled = copy.deepcopy(start).to(device), x.to(device), []
        optimizer = FusedAdamW(model.parameters(), lr=1e-2)
        for _ in range(5):
            metrics.reset()
            (model(batch) - batch).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            accelerator.mark_step()
            compiled.append(metrics.counter_value("UncachedCompile") or 0)
        weights[device] = [parameter.detach().cpu() for parameter in model.parameters()]
    torch.testing.assert_close(weights[LAZY], weights["cpu"])
    assert not torch.equal(weights[LAZY][0], start[0].weight)
    assert compiled[0] and not compiled[-1]


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 48)])
def test_a_quantized_layer_gives_the_cpus_values(bits, group_size):
    layer = QuantizedLinear.from_float(torch.nn.Linear(96, 40), bits=bits, group_size=group_size)
    assert_as_on_the_cpu(layer, torch.randn(3, 96), LAZY)


@pytest.mark.parametrize("kind", ["IQ4_XS", "Q5_K"])
def test_a_compact_layer_acts_as_its_float_twin(kind):
    assert_as_its_float_twin(compact_layer(kind), torch.randn(3, 320), LAZY)


def test_autocast_on_the_host_leaves_a_device_that_has_none_alone():
    x = torch.randn(2, 8)
    with torch.autocast("cpu"):
        y, _ = opdeck.ops.add_rms_norm(x.to(LAZY), x.to(LAZY))
    torch.testing.assert_close(y.cpu(), opdeck.ops.rms_norm(2 * x))


@pytest.fixture
def model(tiny):
    """GPT-2 splits its projection, which runs a kernel of the driver's in Python."""
    torch.manual_seed(0)
    return opdeck.inject_model(tiny("gpt2", initializer_range=0.2), quantize="int8")


def test_a_model_generates_as_on_the_cpu_in_steps_of_one_shape(model):
    expected = generate(opdeck.dequantize_model(copy.deepcopy(model)), tokens=10)
    actual = generate(model.to(LAZY), tokens=10)
    assert execution_path(model) == GRAPH, execution_path(model)
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits)) < 1e-5


@pytest.mark.parametrize("name", empty_places.FACTORS)
def test_a_model_never_sees_its_caches_empty_places(tiny, name):
    empty_places.assert_unseen(tiny, LAZY, name)


def test_without_compiles_steps_it_has_no_graphs(model, declare):
    declare(compiles_steps=False)
    generate(model.to(LAZY), tokens=2)
    assert "lazy has no graphs" in execution_path(model)


def test_without_packages_its_drivers_code_is_foreign(accelerator):
    def first_foreign_function():
        recorded, x = trace.Trace(), torch.ones(4, device=LAZY)
        with recorded.recording():
            x.split(2)
        return recorded.unsupported

    devices.driver_packages.remove("lazy_driver")
    trace._origin.cache_clear()
    assert first_foreign_function() == "lazy_driver.split"
    opdeck.set_accelerator(accelerator)  # as when a backend starts after its driver has run
    assert first_foreign_function() is None


@pytest.mark.parametrize("eager", [False, True])
def test_eager_spares_the_trip_to_the_host_and_the_forced_rounding(declare, eager):
    """xla_checks.py has a device on which claiming it gives wrong values."""
    declare(eager=eager)
    x = torch.ones(2, device=LAZY)
    assert bit_cast(x, torch.int32).tolist() == [0x3F800000] * 2
    assert (force_rounding(x) is x) == eager


@pytest.mark.parametrize(("dims", "is_used"), [(2, True), (4, False), (None, False)])
def test_packed_int4_dims_shapes_the_codes(declare, monkeypatch, recwarn, dims, is_used):
    def product(x, words, group_size, numbers):
        if words.dim() != 2:
            raise RuntimeError("it takes a matrix")
        octets = words.cpu().view(torch.uint8)
        codes = torch.stack([octets & 15, octets >> 4], -1).flatten(1) - 8.0
        scale, zero = numbers.cpu().repeat_interleave(group_size, 0).permute(2, 1, 0)
        return (x.cpu() @ (codes * scale + zero).T).to(LAZY)

    declare(packed_int4_dims=dims)
    monkeypatch.setattr(packed_products, "_verdicts", {})
    layer = QuantizedLinear.from_float(torch.nn.Linear(128, 32), bits=4, group_size=32)
    x = torch.randn(3, 128)
    with torch.library._scoped_library("aten", "IMPL") as library, torch.no_grad():
        library.impl("_weight_int4pack_mm", product, "Lazy")
        moved = copy.deepcopy(layer).to(LAZY)
        assert error(moved(x.to(LAZY)).cpu(), x @ layer.dequantize().T + layer.bias) < 1e-5
        assert ("aten::_weight_int4pack_mm" in operators(lambda: moved(x.to(LAZY)))) == is_used
    assert any(note.category is KernelFallbackWarning for note in recwarn) == (dims == 4)


@pytest.mark.parametrize(("has_fake_tensors", "tried_on"), [(False, "cpu"), (True, "lazy")])
def test_has_fake_tensors_says_where_a_module_is_tried(declare, has_fake_tensors, tried_on):
    seen = set()

    class Watching(torch.nn.Linear):
        def forward(self, x):
            seen.add(x.device.type)
            return super().forward(x)

    declare(has_fake_tensors=has_fake_tensors)
    assert Prober().use_of(Watching(32, 32).to(LAZY)) is not None
    assert seen == {tried_on}


def test_its_lack_of_memory_is_found_without_any_trait(declare):
    declare(compiles_steps=False)
    assert not devices.has_strided_memory(torch.device(LAZY))
