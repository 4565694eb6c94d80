"""A guard watches what the traced Python can read, and not the kernels below it."""

import importlib.util

import pytest
import torch
from torch import nn

from opdeck.graphs.cache import GraphCache
from opdeck.graphs.guards import trace as tracing
from opdeck.graphs.guards.check import GuardedCheck
from opdeck.graphs.guards.guard import Guard
from opdeck.nn import QuantizedLinear


def traced_layer():
    layer = QuantizedLinear.from_float(nn.Linear(64, 32)).eval()
    with torch.no_grad(), (trace := tracing.Trace()).recording():
        layer(torch.ones(1, 64))
    return layer, trace


def test_the_opaque_modules_exist():
    ours = filter(tracing.is_own_name, tracing._OPAQUE)
    assert [name for name in ours if importlib.util.find_spec(name) is None] == []


def test_a_trace_stops_at_the_kernels():
    _, trace = traced_layer()
    modules = {namespace["__name__"] for namespace in trace.functions.values()}
    assert trace.unsupported is None and "torch.nn.modules.module" in modules
    assert not any(m.startswith(("opdeck.ops", "opdeck.quantization.packings")) for m in modules)


def test_a_trace_has_the_classes_that_a_function_was_given_in_each_call():
    kinds = [type(name, (), {}) for name in ("First", "Second")]
    layer = nn.Identity()
    with (trace := tracing.Trace()).recording():
        layer(kinds[0]())
        layer(kinds[1]())
    assert set(kinds) <= trace.types


@pytest.mark.parametrize("changed", [0, 1])
def test_equal_code_in_two_files_is_guarded_in_both(changed):
    files = [{"__name__": f"torch.file_{number}", "SCALE": 2} for number in range(2)]
    functions = [eval("lambda: SCALE", namespace) for namespace in files]
    with (trace := tracing.Trace()).recording():
        functions[0](), functions[1]()
    guard = Guard(trace, tensors=False)
    assert guard.holds()
    files[changed]["SCALE"] = 3
    assert not guard.holds()


@pytest.mark.parametrize("is_in_reach", [True, False])
def test_user_code_is_not_taken_for_its_equal_in_another_file(is_in_reach):
    first, second = (eval("lambda x: x * 2", {"__name__": name}) for name in ("first", "second"))
    model = nn.Sequential(nn.Identity(), nn.Identity())
    model[0].forward, model[1].forward = first, second
    with (trace := tracing.Trace(allows_user_code=True)).recording():
        model(torch.ones(1))
    obstacle = Guard(trace, model if is_in_reach else model[0], tensors=False).obstacle
    unwatched = "second.<lambda>, which is kept where no guard can watch it"
    assert obstacle == (None if is_in_reach else unwatched)


def test_the_memory_inside_a_quantized_weight_is_watched():
    layer, trace = traced_layer()
    guard = Guard(trace, layer, tensors=True)
    layer.weight.copy_(torch.ones(32, 64))
    assert guard.holds(layer)
    codes = getattr(layer.weight, layer.weight.__tensor_flatten__()[0][0])
    codes.data = codes.clone()
    assert not guard.holds(layer)


def test_a_patch_to_a_public_module_class_is_noticed(monkeypatch):
    layer, trace = traced_layer()
    guard = Guard(trace, layer, tensors=True)
    monkeypatch.setattr(QuantizedLinear, "forward", nn.Linear.forward)
    assert not guard.holds(layer)


def test_only_a_tensor_that_no_operator_reads_may_be_replaced():
    layer, trace = traced_layer()
    layer.read, layer.unread = torch.ones(2), torch.ones(2)
    cache = GraphCache(lambda model: None)
    cache.add_trace(layer, "key", trace)
    cache.note_read(layer, [layer.read[1:]])
    layer.unread = torch.zeros(2)
    assert cache.difference(layer) == "QuantizedLinear.unread" and cache.holds(layer)
    kept, layer.unread = layer.unread, torch.zeros(3)
    assert not cache.holds(layer)
    layer.read, layer.unread = torch.ones(2), kept
    assert not cache.holds(layer)


CALLS = []


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps, self.log = nn.Parameter(torch.ones(2)), 1e-6, CALLS
        self.register_buffer("count", torch.zeros(()))

    def plain(self, x):
        return self.scaled(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))

    def scaled(self, x):
        return nn.functional.relu(x) * self.weight

    def branch(self, x):
        return x if len(x) < 100 else -x

    def global_list(self, x):
        CALLS.append(x)

    def own_list(self, x):
        self.log.append(x)

    def buffer(self, x):
        torch.add(self.count, 1, out=self.count)

    def draw(self, x):
        return torch.randn_like(x)


@pytest.mark.parametrize("name", ["plain", "branch", "global_list", "own_list", "buffer", "draw"])
def test_a_check_runs_only_straight_line_functions(name):
    module, state = Functions(), torch.get_rng_state()

    def experiment(recording):
        with recording():
            getattr(module, name)(torch.ones(2))
        return True

    assert not GuardedCheck(experiment).passed
    assert GuardedCheck(experiment, admits_straight_line=True).passed == (name == "plain")
    assert not CALLS and module.count == 0 and torch.equal(state, torch.get_rng_state())


def test_only_the_lines_of_user_code_that_run_count():
    scales = [2.0]

    class UserModule(nn.Module):
        is_loud = False

        def forward(self, x):
            if self.is_loud:
                print(end="")
            return [x * scale for scale in scales]

    def guard_on(module):
        with (trace := tracing.Trace(allows_user_code=True)).recording():
            module(torch.ones(1))
        assert trace.unsupported is None
        return Guard(trace, module, tensors=True)

    guard = guard_on(module := UserModule())
    assert guard.obstacle is None and guard.holds(module)
    scales[0] = 3.0
    assert guard.difference(module) == "scales"
    module.is_loud = True
    assert guard_on(module).obstacle.endswith("forward, which uses print")
