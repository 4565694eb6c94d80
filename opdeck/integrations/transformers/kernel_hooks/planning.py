"""Decides for each call whether our kernel runs, or the module's own code."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import assume_constant_result, is_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opdeck._utils import torch_internals as internals
from opdeck._utils.imports import release_of
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_foreign
from opdeck.op_builder.contract.kernel import NO_KERNEL, REFERENCE
from opdeck.op_builder.selection.dispatch import routed_kernel

from .calls import Call, TensorSpec, describe
from .formulas import Results
from .hooks import HOOKS
from .trials import Plan, try_formulas

# On fewer values, the CPU runs a module's own code in about the time that it takes to decide.
FEWEST_ON_HOST = 2**15
_MOST_PLANS = 1024
# It cannot follow the description of a call, and would break the graph at each hook.
_IS_OLD_COMPILER = release_of(torch.__version__) < (2, 13)

_plans: dict[Call, tuple[Plan | str, Guard]] = {}


def on_our_kernel(
    name: str, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> Results | None:
    """None where the module's own code must run."""
    hook = HOOKS[name]
    x = args[0] if args else kwargs.get(hook.parameters[0])
    if not isinstance(x, Tensor) or x.is_meta:
        return None
    if is_compiling():
        # A test of a dynamic size would split its range, and compile the model twice.
        if hook.pointwise or (x.is_cpu and statically_known_true(x.numel() < FEWEST_ON_HOST)):
            return None
    elif x.is_cpu and x.numel() < FEWEST_ON_HOST:
        return None
    device_type = x.device.type
    if _needs_plain_torch() or why_no_kernel(name, device_type, False):
        return None
    call = describe(name, module, args, kwargs, device_type, pointwise=hook.pointwise)
    if is_compiling():
        plan, run = _constant_plan(*call), hook.operator.call
    else:  # a graph's trace knows the operator, but not the function that was written out for it
        plan, run = plan_for(call), hook.operator
    if isinstance(plan, str):
        return None
    return hook.formulas[plan.formula](run, module, plan.forms, *args, **kwargs)


def _needs_plain_torch() -> bool:
    """An exported program must run without opdeck, and a mode may replace any of torch's calls."""
    if is_compiling():
        return _IS_OLD_COMPILER or _is_exporting()
    modes = internals.function_modes()
    return internals.is_transformed() or torch.jit.is_tracing() or any(map(is_foreign, modes))


@assume_constant_result
def _is_exporting() -> bool:
    """Some releases of the compiler answer True for this themselves, whenever they trace."""
    return torch.compiler.is_exporting()


@assume_constant_result
def why_no_kernel(name: str, device_type: str, needs_grad: bool) -> str:
    """Empty if the device has one. Our reference would be no faster than the module's code."""
    hook = HOOKS[name]
    if hook.host_only and device_type != "cpu":
        return "torch's kernel is as fast"
    kernels = routed_kernel(hook.builder, device_type).operators
    for operator in hook.for_gradient if needs_grad else (hook.operator.name,):
        if kernels[operator] in (REFERENCE, NO_KERNEL):
            return f"{device_type} has no kernel for {operator}"
    return ""


@assume_constant_result
def _constant_plan(*fields: Any) -> Plan | str:
    """The compiler hands over constants, but no named tuple that it made itself."""
    return plan_for(Call(*fields))


def plan_for(call: Call) -> Plan | str:
    """How our kernel gives that call's results, or why it does not."""
    values = chain(call.args, (value for _, value in call.attributes + call.kwargs))
    needs_grad = any(type(value) is TensorSpec and value.needs_grad for value in values)
    if needs_grad and (reason := why_no_kernel(call.hook, call.device_type, True)):
        return reason
    known = _plans.get(call)
    if known is None or not known[1].holds():
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        known = _plans[call] = try_formulas(call)
        known[1].trace.count_as_run()  # a graph that holds our kernel guards the code it replaces
    return known[0]
