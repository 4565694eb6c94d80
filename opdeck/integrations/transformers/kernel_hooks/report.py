"""Says which of a model's hooks ran on our ops, and why the others did not."""

from collections import Counter

from torch import nn

from opdeck._utils.objects.methods import is_class_forward
from opdeck._utils.text import format_table
from opdeck.inject.activations import KernelActivation
from opdeck.inject.norms import SwappedRMSNorm
from opdeck.inject.on_kernels import OnKernels
from opdeck.op_builder.selection.dispatch import routed_kernel

from .hooks import AS_FAST, HOOKS, NO_FASTER, ROTARY
from .layers import has_functions_of_its_own, is_our_forward, kernels_package
from .models import has_replaced_forward, hooked_modules, instance_forward
from .planning import last_calls


def kernel_report(model: nn.Module) -> str:
    """Return a table of the model's kernel hooks, and of what each ran at its last call.

    A row names the op and its kernel, or says why the module ran its own code. Calls under
    `torch.compile` are not recorded.
    """
    kernels_package()
    rows: Counter[tuple[str, str, str]] = Counter()
    for module, owner in hooked_modules(model):
        name = str(module.kernel_layer_name)
        rows[name, type(owner).__name__, _what_ran(name, module, owner)] += 1
    for module in model.modules():
        if isinstance(module, SwappedRMSNorm) and hasattr(module.stock_class, "kernel_layer_name"):
            rows["RMSNorm", module.stock_class.__name__, "inject_model's norm"] += 1
    if not rows:
        return f"{type(model).__name__} has no kernel hooks"
    cells = [(name, kind, str(count), ran) for (name, kind, ran), count in sorted(rows.items())]
    return format_table(("hook", "module", "count", "ran"), cells)


def _what_ran(name: str, module: nn.Module, owner: nn.Module) -> str:
    if has_replaced_forward(module):
        return "a forward that was set on the module"
    if isinstance(method := instance_forward(module), KernelActivation):
        return "inject_model's activation"
    if not is_our_forward(method):
        if method is not None and not is_class_forward(method, module):
            return f"the kernel {vars(module)['_kernel_repo']}"
        if isinstance(owner, OnKernels) and name != ROTARY:
            return "inject_model's kernel, where one takes the call"
        return f"its own code: {_why_not_kernelized(name)}"
    call = last_calls.get(module)
    if call is None:
        return "nothing yet, outside compiled or fused code"
    if isinstance(call, str):
        return f"its own code: {call}"
    hook = HOOKS[name]
    kernel_of = routed_kernel(hook.builder, call.device_type).operators
    operators = hook.for_gradient if call.needs_grad else (hook.operator.name,)
    kernels = sorted({kernel_of[operator] for operator in operators})
    return f"opdeck's {hook.operator.name} ({' + '.join(kernels)})"


def _why_not_kernelized(name: str) -> str:
    if name in NO_FASTER:
        return AS_FAST
    if name not in HOOKS:
        return "opdeck has no op for it"
    if name == ROTARY and not has_functions_of_its_own():
        return "all models share this function in the installed kernels package"
    return "it is not kernelized"
