"""What rules a fast path out before anything is run: modes, hooks and unusual modules."""

import torch
from torch import Tensor, nn

from opdeck._utils import torch_internals as internals
from opdeck.parallel.shards.placement import group_of
from opdeck.parallel.shards.quantized import local_shard
from opdeck.parallel.shards.scope import own_method
from opdeck.quantization.weight import QuantizedWeight

from .guards.trace import is_foreign

_KNOWN_PACKAGES = ("torch.nn.", "transformers.", "opdeck.")


def is_plain_inference() -> bool:
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or internals.is_transformed()
        or internals.is_any_autocast_enabled()
        or internals.has_global_forward_hooks()
        or torch.jit.is_tracing()
        or any(map(is_foreign, internals.function_modes()))  # one may replace any function
    )


def may_replay() -> bool:
    """A dispatch mode, such as another capture or a profiler's, must see each operator."""
    return is_plain_inference() and not internals.dispatch_modes()


def foreign_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks
    return bool(hooks) and not all(map(_only_captures, hooks.values()))


def _only_captures(hook: object) -> bool:
    """transformers' own hooks stay once they are set, but act only if asked for their outputs."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def obstacle(model: nn.Module) -> str | None:
    """Why no graph may stand for it: Python that we do not know may do more than call torch."""
    for name, module in model.named_modules():
        name, forward = name or "the model", own_method(module, "forward")
        if module.training:
            return f"{name} is in training mode"
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        owners = [getattr(hook, "__self__", hook) for hook in hooks if not _only_captures(hook)]
        if not all(getattr(owner, "is_replayable", False) for owner in owners):
            return (
                f"{name} is split by experts" if all(map(is_ours, owners)) else f"{name} has a hook"
            )
        if not type(module).__module__.startswith(_KNOWN_PACKAGES):
            return f"{name} is a {type(module).__module__}.{type(module).__name__}"
        if module._compiled_call_impl or not (forward is None or is_ours(forward)):
            return f"{name}'s forward was replaced"
    tensors = [local_shard(tensor) for tensor in (*model.parameters(), *model.buffers())]
    if odd := {type(t) for t in tensors} - {Tensor, nn.Parameter, QuantizedWeight}:
        return f"it holds a {odd.pop().__name__}"
    if group_of(model) and not all(tensor.is_cpu for tensor in tensors):
        return "it is split, and only the CPU's graphs hold collectives"
    return "it is on several devices" if len({t.device for t in tensors}) > 1 else None


def is_ours(value: object) -> bool:
    return type(value).__module__.startswith("opdeck.")
