"""Decides for each call whether our op runs, or the module's own code."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from opdeck._utils import torch_internals as internals
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_user_object
from opdeck.inject.calls import UNKNOWN, Call, describe
from opdeck.op_builder.contract.kernel import REFERENCE
from opdeck.op_builder.selection.dispatch import has_kernel, routed_kernel

from .hooks import AS_FAST, HOOKS, Hook
from .replacements import Results
from .trials import Plan, find_replacement

# On fewer values, the CPU runs a module's own code in about the time that it takes to decide.
FEWEST_ON_HOST = 2**15
_MOST_PLANS = 1024
_IN_A_MODE = "a TorchFunctionMode is on"
_NO_KERNEL = "opdeck has no kernel for it on this device"

_plans: dict[Call, tuple[Plan | str, Guard]] = {}
# For each module, the last call if our op served it, or else the reason why not.
last_calls: WeakKeyDictionary[nn.Module, Call | str] = WeakKeyDictionary()


def on_our_op(
    name: str, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> Results | None:
    """Run the call on opdeck's op, or return None if the module's own code must run."""
    hook = HOOKS[name]
    x = args[0] if args else kwargs.get(hook.parameters[0])
    if not isinstance(x, Tensor) or x.is_meta:
        last_calls[module] = "its input is not a tensor with values"
        return None
    if reason := _fallback_reason(hook, module, x):
        last_calls[module] = reason
        return None
    call = describe(name, module, args, kwargs, x.device.type, pointwise=hook.pointwise)
    needed = hook.for_gradient if call.needs_grad else (hook.operator.name,)
    is_served = all(has_kernel(hook.builder, operator, call.device_type) for operator in needed)
    plan = _plan_for(call, x.device) if is_served else _NO_KERNEL
    if isinstance(plan, str):
        last_calls[module] = plan
        return None
    results = plan.replacement(hook.operator, module, plan.forms, *args, **kwargs)
    last_calls[module] = "our op does not take these arguments" if results is None else call
    return results


def _fallback_reason(hook: Hook, module: nn.Module, x: Tensor) -> str | None:
    if hook.is_one_kernel and not (x.is_cpu and x.numel() >= FEWEST_ON_HOST):
        return AS_FAST
    if _would_slow_decoding(x):
        return "it is faster for one token"
    kernels = routed_kernel(hook.builder, x.device.type)
    if kernels.name == REFERENCE:  # so the call need not be described
        return _NO_KERNEL
    if internals.is_transformed() or torch.jit.is_tracing():
        return "torch.func or torch.jit is active"
    return _IN_A_MODE if _is_in_a_mode(module) else None


def _would_slow_decoding(x: Tensor) -> bool:
    """Only decoding falls back for its size, so that a small test runs what a real model will."""
    is_one_token = not torch.is_grad_enabled() and 1 in x.shape[1:-1]
    return is_one_token and x.is_cpu and x.numel() < FEWEST_ON_HOST


def _is_in_a_mode(module: nn.Module) -> bool:
    """A user's mode may replace any of torch's calls."""
    # Checkpointing repeats a forward outside its modes, and needs the same tensors to be saved.
    is_repeat = internals.backward_task() >= 0 and last_calls.get(module) == _IN_A_MODE
    return is_repeat or any(map(is_user_object, internals.function_modes()))


def _plan_for(call: Call, device: torch.device) -> Plan | str:
    """How our op gives that call's results, or why it does not."""
    if UNKNOWN in call.arguments:
        return "an argument has an unusual dtype, layout or type"
    known = _plans.get(call)
    if known is None or not known[1].holds():
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        known = _plans[call] = find_replacement(call, device)
        known[1].trace.count_as_run()  # a graph that holds our op guards the code that it replaces
    return known[0]
