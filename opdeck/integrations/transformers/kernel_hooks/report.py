"""Says which of a model's hooks run on our kernels, and why the others do not."""

from collections import Counter

import torch
from torch import Tensor, nn

from opdeck._utils.methods import is_class_forward
from opdeck._utils.text_table import format_table
from opdeck.inject.norms import SwappedRMSNorm
from opdeck.op_builder.selection.dispatch import routed_kernel

from .calls import describe
from .hooks import HOOKS, NO_FASTER, ROTARY
from .layers import has_functions_of_its_own, is_our_forward, kernels_package
from .models import has_foreign_forward, hooked_modules, instance_forward
from .planning import plan_for, why_no_kernel

_USUAL_WIDTH = 64


def kernel_report(model: nn.Module) -> str:
    """A table of the model's hooks, for a usual call in its present mode, dtype and device."""
    kernels_package()
    tensors = (tensor for tensor in model.parameters() if tensor.is_floating_point())
    like = min(tensors, key=lambda tensor: tensor.is_meta, default=torch.empty(0))
    rows: Counter[tuple[str, str, str]] = Counter()
    for module, owner in hooked_modules(model):
        name = str(module.kernel_layer_name)
        with torch.set_grad_enabled(owner.training):
            rows[name, type(owner).__name__, _runs(name, module, owner, like)] += 1
    for module in model.modules():
        if isinstance(module, SwappedRMSNorm) and hasattr(module.stock_class, "kernel_layer_name"):
            rows["RMSNorm", module.stock_class.__name__, "opdeck's norm, from inject_model"] += 1
    if not rows:
        return f"{type(model).__name__} has no kernel hooks"
    cells = [(name, kind, str(count), runs) for (name, kind, runs), count in sorted(rows.items())]
    return format_table(("hook", "module", "count", "runs"), cells)


def _runs(name: str, module: nn.Module, owner: nn.Module, like: Tensor) -> str:
    if has_foreign_forward(module):
        return "a forward that was set on the module"
    if not is_our_forward(method := instance_forward(module)):
        if method is not None and not is_class_forward(method, module):
            return f"the kernel {vars(module)['_kernel_repo']}"
        return f"its own code: {_why_not_kernelized(name)}"
    hook, device_type = HOOKS[name], "cpu" if like.is_meta else like.device.type
    if reason := why_no_kernel(name, device_type, False):
        return f"its own code: {reason}"
    plans = [
        plan_for(describe(name, module, args, {}, device_type, pointwise=hook.pointwise))
        for args in _usual_arguments(name, module, owner, like.dtype)
    ]
    if all(isinstance(plan, str) for plan in plans):
        return f"its own code: {plans[0]}"
    kernel = routed_kernel(hook.builder, device_type).operators[hook.operator.name]
    return f"opdeck's {hook.operator.name} ({kernel})"


def _why_not_kernelized(name: str) -> str:
    if name in NO_FASTER:
        return "torch's kernel is as fast"
    if name not in HOOKS:
        return "opdeck has no op for it"
    if name == ROTARY and not has_functions_of_its_own():
        return "all models share this function in the installed kernels package"
    return "it is not kernelized"


def _usual_arguments(
    name: str, module: nn.Module, owner: nn.Module, dtype: torch.dtype
) -> list[tuple[Tensor, ...]]:
    def empty(*shape: int, requires_grad: bool = False) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)

    if name == ROTARY:
        size = getattr(owner, "head_dim", _USUAL_WIDTH)
        heads = empty(2, 2, 2, size, requires_grad=True).transpose(1, 2)
        return [(heads, heads, *[empty(2, 2, width)] * 2) for width in (size, size // 2)]
    weight = module._parameters.get("weight")
    width = weight.shape[-1] if weight is not None and weight.dim() else _USUAL_WIDTH
    return [(empty(2, 2, width, requires_grad=True),) * len(HOOKS[name].parameters)]
