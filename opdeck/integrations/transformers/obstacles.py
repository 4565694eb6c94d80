"""What rules a fast path out before anything is run: hooks and unusual tensors."""

from torch import Tensor, nn

from opdeck.integrations.peft.hooks import passes_adapter_names
from opdeck.parallel.hooks import is_parallel_hook, is_replayable
from opdeck.parallel.shards.quantized import local_shard
from opdeck.parallel.shards.state import group_of
from opdeck.quantization.weight import QuantizedWeight


def has_active_hooks(module: nn.Module) -> bool:
    return not all(map(_only_captures, module._forward_hooks.values()))


def _only_captures(hook: object) -> bool:
    """transformers' own hooks stay once they are set, but act only if asked for their outputs."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def graph_obstacle(model: nn.Module) -> str | None:
    """Why the model cannot run as a graph, as far as that shows without tracing it, or None."""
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
    hooks = [
        hook for hook in every_hook if not (_only_captures(hook) or passes_adapter_names(hook))
    ]
    if not all(map(is_parallel_hook, hooks)):
        return f"{name} has a hook"
    if not all(map(is_replayable, hooks)):
        return f"{name} is sharded by experts"
    return f"{name} is compiled" if module._compiled_call_impl else None
