"""Decides whether a graph may stand for a model, and notices when it no longer does.

A graph reads the weights' memory at each replay, so writes to them need no notice. Everything that
Python decided while it was captured does.
"""

import copy
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from opdeck import _torch_internals as internals
from opdeck.nn import QuantizedWeight
from opdeck.parallel import local_shard, own_method, team_of

_KNOWN_PACKAGES = ("torch.nn.", "transformers.", "opdeck.")
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


def is_plain_inference() -> bool:
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or internals.is_transformed()
        or internals.is_any_autocast_enabled()
        or internals.has_global_forward_hooks()
        or torch.jit.is_tracing()
    )


def may_replay() -> bool:
    """A dispatch mode, such as another capture, must see each operator."""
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
    if team_of(model) and not all(tensor.is_cpu for tensor in tensors):
        return "it is split, and only the CPU's graphs hold collectives"
    return "it is on several devices" if len({t.device for t in tensors}) > 1 else None


def is_ours(value: object) -> bool:
    return type(value).__module__.startswith("opdeck.")


class Fingerprint:
    """A model's modules, attributes, hooks, tensors and configurations at one moment.

    The model owns it, so it must not refer to the model. `holds` runs on every call, and so leaves
    its loops to C.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._children = modules[1:]
        self._classes = list({type(module) for module in modules})
        # An XLA tensor has no address, and asking for one ends the process.
        tensors = [*map(local_shard, model.parameters()), *model.buffers()]
        tensors = [t for t in tensors if t.device.type != "xla"]
        self._plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter)]
        self._quantized = [t for t in tensors if type(t) is QuantizedWeight]
        self._tables = [vars(child) for child in self._children] + [
            value
            for module in modules
            for name, value in vars(module).items()
            if name in _TABLES or (isinstance(value, dict) and not name.startswith("_"))
        ]
        held = (vars(module).get("config") for module in modules)
        configs = {id(config): config for config in held if hasattr(type(config), "to_dict")}
        self._settings = [vars(config) for config in configs.values()]
        self._saved_settings = copy.deepcopy(self._settings)
        self._objects, self._numbers = list(self._all_objects()), self._all_numbers(model)
        # Held, so that no other object can take one's id.
        self._own = [value for value in vars(model).values() if not is_ours(value)]

    def holds(self, model: nn.Module) -> bool:
        return (
            self._numbers == self._all_numbers(model)
            and all(map(is_, self._objects, self._all_objects()))
            and self._settings == self._saved_settings
        )

    def _all_objects(self) -> Iterator[Any]:
        return chain(
            chain.from_iterable(map(dict.values, self._tables)),
            map(type, self._children),
            map(attrgetter("forward"), self._classes),
            map(attrgetter("_packed"), self._quantized),
        )

    def _all_numbers(self, model: nn.Module) -> list[Any]:
        return [
            torch.get_num_threads(),
            *map(id, (type(model), *vars(model).values())),
            *map(len, self._tables),
            *map(Tensor.data_ptr, self._plain),
            *map(Tensor.stride, self._plain),
            *map(Tensor.numel, self._plain),
            *map(Tensor.data_ptr, map(attrgetter("_packed"), self._quantized)),
        ]
