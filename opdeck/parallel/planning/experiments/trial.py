"""Runs a copy of a model on a few token ids, to see how its modules are called.

The copy's parameters are zeros that take no memory, and its large layers only give zeros.
"""

import contextlib
import copy
import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils.interrupts import tolerating
from opdeck._utils.module_copies import shallow_copy
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import without_subclass_functions
from opdeck.parallel.planning.modules import features, is_experts, is_linear

TOKENS = 5
_HARMLESS = (Tensor.dtype, Tensor.device)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class Trial:
    """`calls` are in the order in which they ended. If the copy cannot run, there are none.

    `read` has the modules whose own parameters some other module uses.
    """

    def __init__(self, model: nn.Module) -> None:
        self.calls: dict[nn.Module, list[Call]] = {}
        self.read: set[nn.Module] = set()
        twin = shallow_copy(model)
        self.twins = {model.get_submodule(path): part for path, part in twin.named_modules()}
        if any("forward" in vars(part) for part in self.twins.values()):
            return  # it would run the original
        calls: dict[nn.Module, list[Call]] = {}
        self._watch(model, twin, calls)
        use_plain_attention(twin)
        (ids,), more = token_arguments(twin)
        takes = inspect.signature(twin.forward).parameters
        with experiment(), tolerating(Exception):
            twin(ids, **more)
            self.calls = {module: list(each) for module, each in calls.items()}
            # A loss may use a weight too. It may also take other labels, and fail.
            twin.train()(ids, **more, **{"labels": ids} if "labels" in takes else {})

    def _watch(self, model: nn.Module, twin: nn.Module, calls: Any) -> None:
        running: list[nn.Module] = []
        read = self.read

        class Watched(Tensor):
            holder: nn.Module

            @classmethod
            def __torch_function__(
                cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                is_harmless = getattr(func, "__self__", None) in _HARMLESS
                if not (is_harmless or func is Tensor.is_floating_point):
                    found = (t.holder for t in tensors_in((args, kwargs)) if type(t) is cls)
                    read.update(module for module in found if running[-1:] != [module])
                with without_subclass_functions():
                    return func(*args, **(kwargs or {}))

        def leave(module: nn.Module, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            running.pop()
            calls.setdefault(module, []).append(Call(args, kwargs, output))

        for path, part in twin.named_modules():
            module = model.get_submodule(path)
            if is_linear(module):
                part.forward = partial(_zeros, features(module)[1])
            elif is_experts(module):
                part.forward = lambda hidden_states, *_, **__: hidden_states * 0
            for name, buffer in part._buffers.items():
                if buffer is not None:
                    is_empty = buffer.is_meta
                    part._buffers[name] = (
                        _empty(buffer) if is_empty else buffer.to("cpu", copy=True)
                    )
            for name, parameter in part._parameters.items():
                if parameter is not None:
                    zeros = _empty(parameter).requires_grad_(parameter.is_floating_point())
                    watched = part._parameters[name] = zeros.as_subclass(Watched)
                    watched.holder = module
            part.register_forward_pre_hook(lambda *_, module=module: running.append(module))
            part.register_forward_hook(partial(leave, module), with_kwargs=True)


@contextlib.contextmanager
def experiment() -> Any:
    """On the CPU and with gradients, whatever the caller's modes, and leaving no trace."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def _empty(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _zeros(width: int, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], width, requires_grad=True).clone()


def token_arguments(model: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]]:
    ids = torch.arange(1, TOKENS + 1, device="cpu")[None]
    takes = inspect.signature(model.forward).parameters
    more = {"decoder_input_ids": ids, "use_cache": False}
    return (ids,), {name: value for name, value in more.items() if name in takes}


def use_plain_attention(twin: nn.Module) -> None:
    """transformers' other implementations need a device."""
    configs: dict[int, Any] = {}
    for part in twin.modules():
        config = vars(part).get("config")
        if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
            own = vars(part)["config"] = configs.setdefault(id(config), copy.copy(config))
            own._attn_implementation_internal = "eager"
