"""Each private piece of torch does what opdeck takes it for."""

import ast
import ctypes
import inspect
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import run_python
from torch.autograd import forward_ad
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.flop_counter import FlopCounterMode

from opdeck._utils import torch_internals as internals

aten = torch.ops.aten
CHECKS = {}


def check(*names):
    return lambda function: CHECKS.update(dict.fromkeys(names, function)) or function


@check("OpOverload", "call_boxed", "parse_schema")
def operators():
    assert isinstance(aten.neg.default, internals.OpOverload)
    assert internals.call_boxed(aten.neg.default._handle, torch.ones(())) == -1
    assert internals.parse_schema("f(Tensor(a!) x) -> ()").is_mutable


@check("is_deterministic")
def the_deterministic_setting():
    torch.use_deterministic_algorithms(True)
    was_seen = internals.is_deterministic()
    torch.use_deterministic_algorithms(False)
    assert was_seen and not internals.is_deterministic()


@check("default_group", "default_store")
def the_default_group_and_its_store():
    assert internals.default_group() is None
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    try:
        keys = store.num_keys()
        internals.default_store().set("a key", "a value")
        assert internals.default_group() is dist.group.WORLD and store.num_keys() == keys + 1
    finally:
        dist.destroy_process_group()
    assert internals.default_group() is None


@check("module_call")
def a_modules_own_call():
    assert internals.module_call is torch.nn.Linear.__call__


@check("function_modes", "without_modes")
def modes_are_listed_and_left():
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        assert [mode.device.type for mode in internals.function_modes()[-1:]] == ["meta"]
        with internals.without_modes():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).is_cpu
    assert counter.get_total_flops() == 0


@check("without_function_overrides")
def a_mode_sees_nothing():
    with torch.device("meta"), internals.without_function_overrides():
        assert torch.ones(1).is_cpu


@check("without_function_modes")
def other_modes_work_while_the_callers_are_aside():
    with torch.device("meta"):
        with internals.without_modes(), internals.without_function_modes():
            assert torch.ones(1).is_cpu
            with torch.device("meta"):
                assert torch.ones(1).is_meta
        assert torch.ones(1).is_meta


@check("inductor_serves")
def inductors_devices():
    assert internals.inductor_serves("cpu") and not internals.inductor_serves("lazy")


@check("active_ddp_module")
def ddp():
    assert internals.active_ddp_module() is None  # test_training.py sees one that is running


@check("without_subclass_functions")
def subclass_functions():
    class Silent(torch.Tensor):
        __torch_function__ = classmethod(lambda *args, **kwargs: None)

    x = torch.ones(()).as_subclass(Silent)
    with internals.without_subclass_functions():
        assert type(x.neg()) is torch.Tensor


@check("running_node", "is_full_backward", "gradient_hooks", "accumulates")
def what_a_backward_pass_does():
    x, other, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    node = (y := x * other).grad_fn

    def look(_):
        assert internals.running_node() is node
        seen.append(
            (internals.is_full_backward(), internals.accumulates(node.next_functions[0][0]))
        )

    assert not internals.gradient_hooks(y)
    y.register_hook(look)
    assert internals.gradient_hooks(y)
    for inputs in (None, x, other):
        y.backward(inputs=inputs, retain_graph=True)
    torch.autograd.grad(y, x)
    assert seen == [(True, True), (False, True), (False, False), (False, False)]
    assert internals.running_node() is None


@check("is_compiled_autograd_on", "without_compiled_autograd", "is_in_compiled_pass")
def compiled_autograd_is_seen_and_left():
    from torch._dynamo import compiled_autograd

    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(internals.is_in_compiled_pass()))
    eager, compiled = x * 2, x * 3
    assert not internals.is_compiled_autograd_on()
    with compiled_autograd._enable(lambda graph: graph):
        assert internals.is_compiled_autograd_on()
        with internals.without_compiled_autograd():
            eager.backward()
        compiled.backward()
    assert seen == [False, True] and x.grad == 5


@check("direct_apply")
def functions_applied_directly():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(y := internals.direct_apply(Double)(x), x) == (y,) == (2,)


@check("after_backward")
def callbacks():
    x, seen = torch.ones((), requires_grad=True), []
    (y := x * 2).register_hook(lambda _: internals.after_backward(lambda: seen.append(x.grad)))
    y.backward()
    assert seen == [2]


@check("local_tensor", "dtensor_spec", "new_dtensor_spec", "new_dtensor", "set_dtensor")
def dtensors():
    from torch.distributed.tensor import Shard, init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, x = init_device_mesh("cpu", (1,)), torch.ones(2, 3)
        spec = internals.new_dtensor_spec(mesh, Shard(1), x.shape, x.dtype)
        tensor = internals.new_dtensor(x, spec)
        assert internals.local_tensor(tensor) is x and internals.dtensor_spec(tensor) is spec
        internals.set_dtensor(tensor, tensor * 2)
        assert torch.equal(tensor.full_tensor(), x * 2)
    finally:
        dist.destroy_process_group()


@check("expect_gradients", "reduced_parameters", "mark_gradient_ready", "has_comm_hook")
def reducers():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp, buckets = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), []

        def note(state, bucket):
            buckets.append(bucket.index())
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(first)

        def first(future):
            return future.value()[0]

        assert not internals.has_comm_hook(ddp)
        ddp.register_comm_hook(None, note)
        assert internals.has_comm_hook(ddp)
        for _ in range(3):
            internals.expect_gradients(ddp.reducer)
            ddp.module(torch.ones(1)).backward()
        assert buckets == [0, 0, 0]

        weight, bias = internals.reduced_parameters(ddp)
        assert weight is ddp.module.weight and bias is ddp.module.bias
        ddp.zero_grad()
        internals.expect_gradients(ddp.reducer)
        weight.register_hook(lambda _: internals.mark_gradient_ready(ddp.reducer, 1))
        weight.sum().backward()
        assert len(buckets) == 4 and (weight.grad, bias.grad) == (1, 0)
    finally:
        dist.destroy_process_group()


@check("has_kernel", "is_operator", "operators_with_kernel", "takes_numbers_as_tensors")
def registrations():
    assert internals.has_kernel("aten::neg", "CPU") and not internals.has_kernel("aten::t", "CPU")
    assert internals.is_operator("aten::neg") and not internals.is_operator("aten::nothing")
    assert "aten::neg" in internals.operators_with_kernel("CPU")
    assert internals.takes_numbers_as_tensors("add")
    assert not internals.takes_numbers_as_tensors("mm")


@check("TorchDispatchMode", "FunctionalTensorMode", "is_fake", "tree_map_only")
def modes():
    assert issubclass(internals.FunctionalTensorMode, internals.TorchDispatchMode)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert internals.is_fake(fake) and not internals.is_fake(torch.ones(1))
    assert internals.tree_map_only(int, str, ([1, None], {"a": 2})) == (["1", None], {"a": "2"})


@check("fake_mode")
def faking():
    real = torch.ones(1)
    with internals.fake_mode() as mode, mode:
        fake = torch.ones(1)
    assert internals.is_fake(fake + real)


@check("any_requires_grad", "below_autograd", "backward_task", "thread_backward")
def autograd():
    x, tasks = torch.ones(1, requires_grad=True), []
    assert internals.any_requires_grad(1, [x]) and not internals.any_requires_grad(x.detach())
    with internals.below_autograd():
        assert not (x * 2).requires_grad
    x.register_hook(lambda _: tasks.append(internals.backward_task()))
    x.sum().backward()
    assert internals.backward_task() == -1 != tasks[0]
    with torch.autograd.set_multithreading_enabled(True):
        internals.thread_backward(False)
        assert not torch.autograd.is_multithreading_enabled()


@check("is_transformed")
def transforms():
    with forward_ad.dual_level():
        assert internals.is_transformed()
    assert torch.vmap(lambda x: x * internals.is_transformed())(torch.ones(1)) == 1
    assert not internals.is_transformed()


@check("is_any_autocast_enabled", "without_autocast", "without_key")
def autocast():
    x = torch.ones(1, 1)
    with torch.autocast("cpu"):
        assert internals.is_any_autocast_enabled()
        for guard in (internals.without_autocast, lambda: internals.without_key("AutocastCPU")):
            with guard():
                assert (x @ x).dtype == torch.float32
    assert not internals.is_any_autocast_enabled()


@check("assert_async", "onednn_linear", "packed_product")
def functions():
    with pytest.raises(RuntimeError, match="why"):
        internals.assert_async(torch.tensor(False), "why")
    x = torch.full((1, 2), 2.0)
    assert internals.onednn_linear(x, x, torch.ones(1)).tolist() == [[9]]
    codes = torch.ones(32, 32, dtype=torch.int8)
    assert internals.packed_product(8, torch.ones(1, 32), codes, torch.ones(32)).eq(32).all()


@check("disable_dynamo", "retaining_compiled_graphs")
def compiler():
    outside = internals.disable_dynamo(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: outside(x), backend="eager")(torch.zeros(())) == 0
    with internals.retaining_compiled_graphs():
        assert not torch._functorch.config.donated_buffer


@check("make_wrapper", "swap_implementations", "set_conjugate", "set_negative")
def tensors():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: None)

    assert internals.make_wrapper(Wrapper, (2, 3), (1, 2), dtype=torch.half).stride() == (1, 2)
    x, y = torch.zeros(1), torch.tensor([1 + 2j])
    internals.swap_implementations(x, y)
    internals.set_conjugate(x, True)
    internals.set_negative(x, True)
    assert (x.clone().item(), y.item()) == (-1 + 2j, 0)


@check("storage_at", "CPU_KEYS")
def storages():
    x = torch.tensor([7], dtype=torch.uint8)
    assert internals.storage_at(x.data_ptr(), torch.device("cpu"), 1).tolist() == [7]
    assert aten.neg.default.redispatch(internals.CPU_KEYS, torch.ones(())) == -1


@check("add_python_device", "added_device_name", "python_devices", "ADDED_DEVICE_TYPE")
def devices():
    run_python("""
        import torch, types
        from opdeck._utils import torch_internals as internals

        internals.add_python_device("toy", types.SimpleNamespace())
        assert internals.added_device_name() == "toy"
        assert internals.python_devices.create_empty_tensor((0,), torch.int8).device.type == "toy"
        stream = torch.Stream(stream_id=0, device_index=0, device_type=internals.ADDED_DEVICE_TYPE)
        assert stream.device.type == "toy"
    """)


@check("has_global_forward_hooks", "is_step_observed")
def hooks():
    from torch.nn.modules import module

    for register in (module.register_module_forward_hook, module.register_module_forward_pre_hook):
        with register(print):
            assert internals.has_global_forward_hooks()
    sgd = torch.optim.SGD([torch.ones(1)])
    for register in (
        sgd.register_step_pre_hook,
        sgd.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
        lambda _: torch.profiler.profile(),
    ):
        with register(print):
            assert internals.is_step_observed(sgd)
    assert not internals.has_global_forward_hooks() and not internals.is_step_observed(sgd)


@check("dispatch_modes")
def counting_modes():
    assert not internals.dispatch_modes()
    with internals.TorchDispatchMode():
        assert internals.dispatch_modes() == 1


@check("is_profiling", "dispatch_key", "tensor_guards")
def questions():
    with torch.profiler.profile():
        assert internals.is_profiling()
    assert not internals.is_profiling() and internals.dispatch_key("xla") == "XLA"
    description = internals.tensor_guards([x := torch.ones(2, 2)])
    assert description.check(x + 1)
    assert not any(map(description.check, (x.T, x[:1], x.half(), x.to("meta"))))


@check("set_lasting_mode")
def lasting_modes():
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) / 2 if func is torch.ones else func(*args)

    with torch.device("cpu"):
        internals.set_lasting_mode(Halving, is_on=True)
    halved = torch.ones(())
    internals.set_lasting_mode(Halving, is_on=False)
    assert (halved, torch.ones(())) == (0.5, 1)


@check("as_dispatched", "as_functional")
def functional_wrappers():
    bare = torch.zeros(2)
    wrapper = internals.as_functional(bare)
    assert wrapper is not bare and internals.as_functional(wrapper) is wrapper
    assert internals.as_dispatched(wrapper) is bare is internals.as_dispatched(bare)
    wrapper[1:].add_(1)
    assert internals.as_dispatched(wrapper).tolist() == [0, 1]


@check("with_aliasing", "aliasing_restored", "is_below_functionalization")
@check("makes_functional_tensors")
def aliasing():
    """test_lazy_plugin.py shows what they are for."""

    def kernel(written, same, untouched):
        assert torch._is_functional_tensor(written) and not internals.is_below_functionalization()
        written[1:].add_(1)
        return same * 2

    x, other = torch.zeros(2), torch.zeros(2)
    with internals.without_key("Functionalize"):
        assert internals.is_below_functionalization()
        assert internals.with_aliasing(kernel, x, x, other).tolist() == [0, 2]
    assert (x.tolist(), other._version) == ([0, 1], 0)
    torch._enable_functionalization()
    try:
        assert torch._is_functional_tensor(torch.empty(0))
        assert not internals.makes_functional_tensors(torch.device("cpu"))
    finally:
        torch._disable_functionalization()


@check("is_in_fake_mode")
def seeing_a_fake_mode():
    with internals.fake_mode() as mode:
        assert not internals.is_in_fake_mode()
        with mode:
            assert internals.is_in_fake_mode()


@check("constant_when_compiled")
def constants():
    marked = torch.compiler.assume_constant_result(lambda: None)
    assert vars(internals.constant_when_compiled(lambda: None)) == vars(marked) != {}


@pytest.mark.parametrize("device_type", ["cuda", "mps", "xpu"])
def test_autocast_is_seen_on_the_device_that_torch_is_built_for(monkeypatch, device_type):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(device_type))
    is_enabled = internals._complete_autocast_test()
    assert not is_enabled()
    torch.set_autocast_enabled(device_type, True)
    try:
        assert is_enabled()
    finally:
        torch.set_autocast_enabled(device_type, False)


@check("is_compiled")
def compiled_functions():
    assert internals.is_compiled(torch.compile(torch.relu, backend="eager"))
    assert not internals.is_compiled(torch.relu)


@check("skip_frames")
def skipped_frames():
    def callee():
        return torch.compiler.is_dynamo_compiling(), torch.ones(()).neg()

    assert torch.compile(callee, backend="eager")()[0]
    assert not torch.compile(internals.skip_frames(lambda: callee()), backend="eager")()[0]


@check("tensor_handles")
def handles():
    library = ctypes.CDLL(next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*")))
    x, count = torch.ones(7), ctypes.c_int64()
    with internals.tensor_handles([None, x]) as array:
        library.aoti_torch_get_numel(ctypes.c_void_p(array[1]), ctypes.byref(count))
        assert (array[0], count.value, x._use_count()) == (None, 7, 2)
    assert x._use_count() == 1


@check("host_timeout", "dtensor_strategies")
def distributed():
    timeout = timedelta(seconds=7)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        assert internals.host_timeout(dist.group.WORLD) == 7
    finally:
        dist.destroy_process_group()
    types, register = internals.dtensor_strategies()
    assert {"OpStrategy", "OpSpec", "DTensorSpec", "RuntimeSchemaInfo"} <= vars(types).keys()
    assert len(inspect.signature(register).parameters) == 3


@check("add_to_each")
def each_gets_its_own_integer_exactly():
    tensor = torch.zeros(2, dtype=torch.int64)
    internals.add_to_each(tensor.split(1), [2**62 + 1, -3])
    assert tensor.tolist() == [2**62 + 1, -3]


@check("grouped_product")
def grouped_product():
    assert "offs=None" in str(aten._grouped_mm.default._schema)
    assert internals.grouped_product.__name__ == "_grouped_mm"


@check("abandon_graph_pool")
def graph_pools():
    """torch's build for the CPU only declares these."""
    stub = (Path(torch.__file__).with_name("_C") / "__init__.pyi").read_text(encoding="utf-8")
    for name in ("endAllocateToPool", "releasePool"):
        assert f"def _cuda_{name}(device: _int, mempool_id:" in stub
    internals.abandon_graph_pool("cpu", 0, (0, 1))


@pytest.mark.parametrize("function", dict.fromkeys(CHECKS.values()), ids=lambda f: f.__name__)
def test_it_does_what_opdeck_takes_it_for(function):
    function()


def test_every_one_has_a_check():
    offered = set()
    for node in ast.parse(inspect.getsource(internals)).body:
        if isinstance(node, ast.FunctionDef):
            offered.add(node.name)
        elif isinstance(node, ast.Assign):  # aliases of types are annotated, and need no check
            offered |= {name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name)}
    assert {name for name in offered if not name.startswith("_")} <= CHECKS.keys()
    assert CHECKS.keys() <= vars(internals).keys()
