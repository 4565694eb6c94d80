"""Every private function and variable of torch's that opdeck uses, each with a test.

A torch upgrade that moves one needs a fix in this file only.
"""

import contextlib
import ctypes
import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast

import torch
from torch import _C
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, _pytree

if TYPE_CHECKING:  # DTensor and FSDP are slow to import
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement
    from torch.distributed.tensor._dtensor_spec import DTensorSpec
    from torch.distributed.tensor._op_schema import OpSchema  # noqa: F401 (for annotations)

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

OpOverload: TypeAlias = torch._ops.OpOverload  # such as `torch.ops.aten.add.Tensor`
OpOverloadPacket: TypeAlias = torch._ops.OpOverloadPacket  # such as `torch.ops.aten.add`
FunctionSchema: TypeAlias = _C.FunctionSchema
DispatchKeySet: TypeAlias = _C.DispatchKeySet
FunctionalTensorMode: TypeAlias = functional_tensor.FunctionalTensorMode
TorchDispatchMode: TypeAlias = _python_dispatch.TorchDispatchMode
# An operator's arguments, as `__torch_dispatch__` and `__torch_function__` are given them.
Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]

_optimizers = importlib.import_module("torch.optim.optimizer")  # torch.optim hides the attribute
_are_transforms_active = _C._are_functorch_transforms_active

add_to_each = torch._foreach_add_  # in a few launches, however many tensors
any_requires_grad = _C._any_requires_grad
assert_async = torch._assert_async
below_autograd = _C._AutoDispatchBelowAutograd
call_boxed = _C._dispatch_call_boxed
disable_dynamo = torch._disable_dynamo  # unlike torch.compiler.disable, it imports no compiler
dispatch_modes = _C._len_torch_dispatch_stack
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
is_below_functionalization = partial(
    _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.Functionalize
)
is_deterministic = _C._get_deterministic_algorithms
is_fake = fake_tensor.is_fake
is_operator = _C._dispatch_has_kernel
module_call = torch.nn.Module._wrapped_call_impl  # its `__call__`, even if that is patched
make_wrapper = torch.Tensor._make_wrapper_subclass
parse_schema = _C.parse_schema
swap_implementations = _C._swap_tensor_impl
tree_map_only = _pytree.tree_map_only
without_autocast = _C._DisableAutocast
without_function_overrides = _C.DisableTorchFunction  # of modes and of subclasses
without_subclass_functions = _C.DisableTorchFunctionSubclass

# What a device written in Python needs.
CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
ADDED_DEVICE_TYPE = int(_C._autograd.DeviceType.PrivateUse1.value)
added_device_name = _C._get_privateuse1_backend_name
backward_task = _C._current_graph_task_id
operators_with_kernel = _C._dispatch_get_registrations_for_dispatch_key
python_devices: Any = getattr(_C, "_acc", None)  # since torch 2.10
set_conjugate, set_negative = _C._set_conj, _C._set_neg
storage_at = cast(
    Callable[[int, torch.device, int], torch.UntypedStorage],  # from an address and a size
    _C._construct_storage_from_data_pointer,
)
takes_numbers_as_tensors = _C._should_allow_numbers_as_tensors
thread_backward = _C._set_multithreading_enabled


def _complete_autocast_test() -> Callable[[], bool]:
    """torch's own check overlooks some devices, so this adds the accelerator if needed."""
    torchs_test, device = _C._is_any_autocast_enabled, torch.accelerator.current_accelerator()
    if device is None or not torch.amp.is_autocast_available(kind := device.type):
        return torchs_test
    was_enabled = torch.is_autocast_enabled(kind)
    torch.set_autocast_enabled(kind, True)
    is_seen = torchs_test()
    torch.set_autocast_enabled(kind, was_enabled)
    return torchs_test if is_seen else lambda: torchs_test() or torch.is_autocast_enabled(kind)


is_any_autocast_enabled = _complete_autocast_test()


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, less its import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def add_python_device(name: str, module: ModuleType) -> None:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module)


def set_lasting_mode(kind: type[TorchFunctionMode], *, is_on: bool) -> None:
    """Puts a torch-function mode under those of `with` blocks, which may end before it does."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    modes = [mode for mode in reversed(modes) if type(mode) is not kind]
    if is_on:  # the default device's mode insists on being the lowest
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes.insert(int(default in modes), kind())
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def is_compiled(function: object) -> bool:
    """Whether `function` is a result of `torch.compile`."""
    return hasattr(function, "_torchdynamo_orig_callable")


def skip_frames(function: _Function) -> _Function:
    """Past a graph break, the compiler leaves it and its callees alone. It may still inline it."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def function_modes() -> list[TorchFunctionMode]:
    return [_C._get_function_stack_at(at) for at in range(_C._len_torch_function_stack())]


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Neither dispatch modes nor function modes, such as a default device, see what runs here."""
    with _python_dispatch._disable_current_modes(), _C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Suspends the caller's modes. Subclasses and new modes work, even in `without_modes`."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        with _C._EnableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


class TensorGuards(Protocol):
    def check(self, *tensors: torch.Tensor) -> bool: ...


def tensor_guards(tensors: Sequence[torch.Tensor]) -> TensorGuards:
    """Compares other tensors' types, devices, shapes and strides with these, in C++."""
    guards: Any = _C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


@contextlib.contextmanager
def fake_mode() -> Iterator[contextlib.AbstractContextManager[object]]:
    """The mode's tensors have no values. In here, an operator that fails on them logs nothing."""
    log = logging.getLogger(fake_tensor.__name__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    finally:
        log.disabled = was_disabled


def is_in_fake_mode() -> bool:
    """As under `torch.compile` and `torch.export`."""
    return torch._guards.detect_fake_mode() is not None


def without_key(name: str) -> AbstractContextManager[object]:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._dispatch_key_parse(name)))


def aliasing_restored() -> AbstractContextManager[object]:
    """Turns functionalization on again, for a kernel or a `__torch_dispatch__`, which run below it.

    A functionalized device's views are otherwise copies, and its new tensors give wrong ones later.
    """
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False)


def makes_functional_tensors(device: torch.device) -> bool:
    """Whether it does so by itself. Under a caller's own functionalization, every device does."""
    key = _C.DispatchKey.Functionalize
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    neutral = _C._ForceDispatchKeyGuard(included.remove(key), excluded.remove(key))
    with neutral, without_modes(), _C._DisableFuncTorch():
        return torch._is_functional_tensor(torch.empty(0, device=device))


def as_dispatched(tensor: torch.Tensor) -> torch.Tensor:
    """What a dispatch mode gets for it. A functional tensor has another inside after each write."""
    if not torch._is_functional_tensor(tensor):
        return tensor
    if not is_below_functionalization():
        torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def as_functional(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if torch._is_functional_tensor(tensor) else torch._to_functional_tensor(tensor)


def with_aliasing(function: Callable[..., _Result], *args: Any) -> _Result:
    """Runs a kernel on a functionalized device's bare tensors, with views and writes that work.

    Kernels run below functionalization, where a lazy device's views are copies. So this wraps the
    tensors again, and copies writes back. It names no dispatch key, and so works for every op,
    whenever the op or the backend was defined.
    """
    if not is_below_functionalization():
        return function(*args)
    pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the bare tensor's id

    def wrapped(bare: torch.Tensor) -> torch.Tensor:
        if torch._is_functional_tensor(bare):
            return bare
        if id(bare) not in pairs:
            pairs[id(bare)] = bare, torch._to_functional_tensor(bare)
        return pairs[id(bare)][1]

    def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
        torch._sync(tensor)
        return torch._from_functional_tensor(tensor)

    # Autograd's key is where torch takes composite operators apart, and their parts may be views.
    decomposing = _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False)
    with aliasing_restored(), decomposing, torch.no_grad():
        results = function(*tree_map_only(torch.Tensor, wrapped, args))
        results = tree_map_only(torch.Tensor, unwrapped, results)
        values = [(bare, unwrapped(wrapper)) for bare, wrapper in pairs.values()]
    for bare, value in values:
        if value is not bare:  # the kernel wrote to it
            bare.copy_(value)
    return results


def dispatch_key(device_type: str) -> str:
    return _C._dispatch_key_for_device(device_type)


def is_transformed() -> bool:
    """Whether forward-mode AD or torch.func is at work. They see through plain torch only."""
    return forward_ad._current_level >= 0 or _are_transforms_active()


def has_global_forward_hooks() -> bool:
    return bool(_modules._global_forward_hooks or _modules._global_forward_pre_hooks)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizers._global_optimizer_pre_hooks
        or _optimizers._global_optimizer_post_hooks
        or is_profiling()
    )


@contextlib.contextmanager
def tensor_handles(
    tensors: Sequence[torch.Tensor | None],
) -> "Iterator[ctypes.Array[ctypes.c_void_p]]":
    """A C array of the stable ABI's handles, with null for None."""
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    aoti: Any = _C._aoti
    capsules = [None if t is None else aoti.unsafe_alloc_void_ptr_from_tensor(t) for t in tensors]
    try:
        yield (ctypes.c_void_p * len(capsules))(*(c and address(c, None) for c in capsules))
    finally:
        # The function for a single handle never frees it.
        aoti.alloc_tensors_by_stealing_from_void_ptrs(list(filter(None, capsules)))


def packed_product(bits: int, *args: Any) -> torch.Tensor:
    return (torch._weight_int8pack_mm if bits == 8 else torch._weight_int4pack_mm)(*args)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# `torch.distributed.group.WORLD`, with no call in Python. A build without that package has none.
default_group: Callable[[], "ProcessGroup | None"] = partial(
    getattr,
    getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None),
    "_default_pg",
    None,
)


def default_store() -> "torch.distributed.Store":
    return torch.distributed.distributed_c10d._get_default_store()


def host_timeout(group: "ProcessGroup") -> float:
    options = getattr(group._get_backend(torch.device("cpu")), "options", None)
    default = torch.distributed.constants.default_pg_timeout
    return getattr(options, "_timeout", default).total_seconds()


def retaining_compiled_graphs() -> AbstractContextManager[object]:
    """A compiled backward pass may otherwise write over its saved tensors."""
    return torch._functorch.config.patch(donated_buffer=False)


def dtensor_strategies() -> tuple[ModuleType, Callable[..., None]]:
    """DTensor's module of strategy types, and its function that registers a strategy."""
    from torch.distributed.tensor import DTensor, _op_schema

    return _op_schema, DTensor._op_dispatcher.sharding_propagator.register_op_strategy


local_tensor = attrgetter("_local_tensor")  # a DTensor's, outside autograd
dtensor_spec = attrgetter("_spec")


def new_dtensor_spec(
    mesh: "DeviceMesh", placement: "Placement", shape: Sequence[int], dtype: torch.dtype
) -> "DTensorSpec":
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, (placement,), TensorMeta(torch.Size(shape), strides, dtype))


def new_dtensor(local: torch.Tensor, spec: "DTensorSpec") -> "DTensor":
    """`from_local` would move it to the mesh's device, which a model may have left."""
    return sys.modules["torch.distributed.tensor"].DTensor(local, spec, requires_grad=False)


def set_dtensor(tensor: "DTensor", values: "DTensor") -> None:
    tensor._local_tensor, tensor._spec = values._local_tensor, values._spec


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: runs once this backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


running_node = _C._current_autograd_node  # in a callback, the node that started a nested pass
is_full_backward = torch.autograd._is_checkpoint_valid  # not `autograd.grad`, and no `inputs`
gradient_hooks = attrgetter("_backward_hooks")  # a tensor's


def accumulates(leaf_node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward pass adds to this leaf's `grad`."""
    try:
        return _C._will_engine_execute_node(leaf_node)
    except RuntimeError:  # it refuses to answer for the inputs of `autograd.grad`
        return False


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the Python overhead that serves `setup_context` and `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _compiled_autograd_has(flag: str) -> bool:
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), flag, False)


def is_in_compiled_pass() -> bool:
    return _compiled_autograd_has("in_compiled_autograd_region")


def is_compiled_autograd_on() -> bool:
    return _compiled_autograd_has("compiled_autograd_enabled")


def without_compiled_autograd() -> AbstractContextManager[None]:
    return sys.modules["torch._dynamo.compiled_autograd"]._disable()


def expect_gradients(reducer: "torch.distributed.Reducer") -> None:
    """Readies DDP's reducer for a backward pass, even if another has run since the last forward."""
    reducer._rebuild_buckets()
    reducer.prepare_for_backward([])


def reduced_parameters(ddp: torch.nn.parallel.DistributedDataParallel) -> list[torch.Tensor]:
    """In the order in which its reducer numbers them."""
    return ddp._build_params_for_reducer()[0]


def mark_gradient_ready(reducer: "torch.distributed.Reducer", number: int) -> None:
    """During a backward pass. After the last one, the means are stored as that pass ends."""
    reducer._autograd_hook(number)  # type: ignore[attr-defined]


def has_comm_hook(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    return "comm_hook" in ddp._get_ddp_logging_data()


def active_ddp_module() -> torch.nn.parallel.DistributedDataParallel | None:
    """The DistributedDataParallel whose forward pass is running, if any."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def inductor_serves(device_type: str) -> bool:
    """Whether Inductor has a code generator for the device. Asking imports the compiler."""
    common = importlib.import_module("torch._inductor.codegen.common")
    common.init_backend_registration()
    return common.get_scheduling_for_device(device_type) is not None


grouped_product = getattr(torch, "_grouped_mm", None)  # which `F.grouped_mm` calls


def abandon_graph_pool(device_type: str, index: int, pool: object) -> None:
    """After a failed capture. torch before 2.13 thinks it is still on, and frees no cache."""
    if end := getattr(_C, f"_{device_type}_endAllocateToPool", None):
        with contextlib.suppress(RuntimeError):  # torch has done so
            end(index, pool)
            getattr(_C, f"_{device_type}_releasePool")(index, pool)
