"""Runs a meta copy of a model on a few token ids, to see how its modules are called.

The copy's parameters are zeros that take no memory, and its large layers only return zeros. They
are on the CPU and not the meta device, since a model's code may read values. A second pass, in
training mode with labels, finds the weights that only the loss reads.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils.errors import tolerating
from opdeck._utils.objects.methods import has_own_forward
from opdeck._utils.objects.module_copies import shallow_copy
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, without_subclass_functions
from opdeck.parallel.planning.library import model_library
from opdeck.parallel.planning.modules import features, is_experts, is_linear, memoryless_zeros

TOKENS = 5
_HARMLESS = (Tensor.dtype, Tensor.device)

Arguments = tuple[Args, Kwargs]


class Call(NamedTuple):
    args: Args
    kwargs: Kwargs
    output: object


class Trace:
    """The calls of each module, and the modules whose parameters other code reads.

    `calls` is in the order in which the calls returned, and is empty if the copy cannot run. `read`
    holds the modules of whose parameters another module uses more than the dtype and device.
    """

    def __init__(self, model: nn.Module) -> None:
        self.calls: dict[nn.Module, list[Call]] = {}
        self.read: set[nn.Module] = set()
        copy = shallow_copy(model)
        self.meta_copies = {model.get_submodule(path): part for path, part in copy.named_modules()}
        if any(map(has_own_forward, self.meta_copies.values())):
            return  # a forward that was set on a module would run the original
        calls = self._instrument(model, copy)
        model_library().make_portable(copy)
        with experiment(), tolerating(Exception):
            args, kwargs = token_arguments(copy)
            copy(*args, **kwargs)
            self.calls = {module: list(each) for module, each in calls.items()}
            # A loss may use a weight too. It may also take other labels, and fail.
            args, kwargs = token_arguments(copy, for_loss=True)
            copy.train()(*args, **kwargs)

    def _instrument(self, model: nn.Module, copy: nn.Module) -> dict[nn.Module, list[Call]]:
        """Replaces the copy's parameters by zeros, and returns a dict that records its calls."""
        calls: dict[nn.Module, list[Call]] = {}
        running: list[nn.Module] = []
        read = self.read

        class Watched(Tensor):
            holder: nn.Module

            @classmethod
            def __torch_function__(
                cls,
                func: Callable[..., object],
                types: object,
                args: Args = (),
                kwargs: Kwargs | None = None,
            ) -> object:
                is_harmless = getattr(func, "__self__", None) in _HARMLESS
                if not (is_harmless or func is Tensor.is_floating_point):
                    found = (t.holder for t in tensors_in((args, kwargs)) if type(t) is cls)
                    read.update(module for module in found if running[-1:] != [module])
                with without_subclass_functions():
                    return func(*args, **(kwargs or {}))

        def leave(
            module: nn.Module, _: nn.Module, args: Args, kwargs: Kwargs, output: object
        ) -> None:
            running.pop()
            calls.setdefault(module, []).append(Call(args, kwargs, output))

        for path, part in copy.named_modules():
            module = model.get_submodule(path)
            if is_linear(module):
                part.forward = partial(_zeros, features(module)[1])
            elif is_experts(module):
                part.forward = lambda hidden_states, *_, **__: hidden_states * 0
            for name, buffer in part._buffers.items():
                if buffer is not None and buffer.is_meta:
                    part._buffers[name] = memoryless_zeros(buffer, buffer.dtype)
                elif buffer is not None:
                    part._buffers[name] = buffer.to("cpu", copy=True)
            for name, parameter in part._parameters.items():
                if parameter is not None:
                    zeros = memoryless_zeros(parameter, parameter.dtype)
                    zeros.requires_grad_(parameter.is_floating_point())
                    watched = part._parameters[name] = zeros.as_subclass(Watched)
                    watched.holder = module
            part.register_forward_pre_hook(lambda *_, module=module: running.append(module))
            part.register_forward_hook(partial(leave, module), with_kwargs=True)
        return calls


@contextlib.contextmanager
def experiment() -> Iterator[None]:
    """Runs on the CPU with gradients in any caller's mode, and restores the random state."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def token_arguments(model: nn.Module, *, for_loss: bool = False) -> Arguments:
    """Token ids, and those of a language model's usual keywords that its `forward` takes."""
    ids = torch.arange(1, TOKENS + 1, device="cpu")[None]
    options: dict[str, object] = {"decoder_input_ids": ids, "use_cache": False}
    if for_loss:
        options["labels"] = ids
    taken = inspect.signature(model.forward).parameters
    return (ids,), {name: value for name, value in options.items() if name in taken}


def _zeros(width: int, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], width, requires_grad=True).clone()
