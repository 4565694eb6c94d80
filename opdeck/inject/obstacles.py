"""What rules a fast path out before anything is run: hooks and unusual modules."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from opdeck._utils.methods import Method, own_method
from opdeck.parallel.hooks import is_parallel_hook, is_replayable
from opdeck.parallel.shards.quantized import local_shard
from opdeck.parallel.shards.state import group_of
from opdeck.quantization.weight import QuantizedWeight


@dataclass(frozen=True)
class Library:
    """What the fast paths must know of the library that a model comes from."""

    package: str
    is_passive_hook: Callable[[object], bool]  # a forward hook of its own, which a call may skip
    plain_caches: tuple[type, ...]  # KV caches whose `update` only needs the keys and values

    def has_active_hooks(self, module: nn.Module) -> bool:
        return not all(map(self.is_passive_hook, module._forward_hooks.values()))


def graph_obstacle(model: nn.Module, library: Library) -> str | None:
    """Why no graph may stand for it: Python that we do not know may do more than call torch."""
    for name, module in model.named_modules():
        if reason := _module_obstacle(name or "the model", module, library):
            return reason
    tensors = [local_shard(tensor) for tensor in (*model.parameters(), *model.buffers())]
    if odd := {type(t) for t in tensors} - {Tensor, nn.Parameter, QuantizedWeight}:
        return f"it holds a {odd.pop().__name__}"
    if group_of(model) and not all(tensor.is_cpu for tensor in tensors):
        return "it is tensor-parallel, and only the CPU's graphs hold collectives"
    return "it is on several devices" if len({t.device for t in tensors}) > 1 else None


def _module_obstacle(name: str, module: nn.Module, library: Library) -> str | None:
    if module.training:
        return f"{name} is in training mode"
    every_hook = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    hooks = [hook for hook in every_hook if not library.is_passive_hook(hook)]
    if not all(map(is_parallel_hook, hooks)):
        return f"{name} has a hook"
    if not all(map(is_replayable, hooks)):
        return f"{name} is sharded by experts"
    kind = type(module)
    if not f"{kind.__module__}.".startswith(("torch.nn.", "opdeck.", f"{library.package}.")):
        return f"{name} is a {kind.__module__}.{kind.__name__}"
    forward = own_method(module, "forward")
    if module._compiled_call_impl or not (forward is None or isinstance(forward, Method)):
        return f"{name}'s forward was replaced"
    return None
