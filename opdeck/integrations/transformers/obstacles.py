"""What rules a fast path out before anything is run: hooks and unusual modules."""

from types import MethodType

from torch import Tensor, nn

from opdeck._utils.methods import Method, is_class_forward, own_method
from opdeck.graphs.guards.trace import is_own_name
from opdeck.parallel.hooks import is_parallel_hook, is_replayable
from opdeck.parallel.shards.quantized import local_shard
from opdeck.parallel.shards.state import group_of
from opdeck.quantization.weight import QuantizedWeight

_KNOWN_PACKAGES = ("torch.nn.", "opdeck.", "transformers.")


def has_active_hooks(module: nn.Module) -> bool:
    return not all(map(_only_captures, module._forward_hooks.values()))


def _only_captures(hook: object) -> bool:
    """transformers' own hooks stay once they are set, but act only if asked for their outputs."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def graph_obstacle(model: nn.Module) -> str | None:
    """Why no graph may stand for it: Python that we do not know may do more than call torch."""
    for name, module in model.named_modules():
        if reason := _module_obstacle(name or "the model", module):
            return reason
    tensors = [local_shard(tensor) for tensor in (*model.parameters(), *model.buffers())]
    if odd := {type(t) for t in tensors} - {Tensor, nn.Parameter, QuantizedWeight}:
        return f"it holds a {odd.pop().__name__}"
    if group_of(model) and not all(tensor.is_cpu for tensor in tensors):
        return "it is tensor-parallel, and only the CPU's graphs hold collectives"
    return "it is on several devices" if len({t.device for t in tensors}) > 1 else None


def _module_obstacle(name: str, module: nn.Module) -> str | None:
    if module.training:
        return f"{name} is in training mode"
    every_hook = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    hooks = [hook for hook in every_hook if not _only_captures(hook)]
    if not all(map(is_parallel_hook, hooks)):
        return f"{name} has a hook"
    if not all(map(is_replayable, hooks)):
        return f"{name} is sharded by experts"
    kind = type(module)
    if not f"{kind.__module__}.".startswith(_KNOWN_PACKAGES):
        return f"{name} is a {kind.__module__}.{kind.__name__}"
    forward = own_method(module, "forward")
    is_kernel = isinstance(forward, MethodType) and is_own_name(forward.__module__ or "")
    is_known = forward is None or isinstance(forward, Method) or is_kernel
    if module._compiled_call_impl or not (is_known or is_class_forward(forward, module)):
        return f"{name}'s forward was replaced"
    return None
