"""Finishes the modules around converted layers, and the optimizers that train them.

pickle restores those after their children, and their classes belong to other libraries. So the
first converted layer patches the two `fill_` functions in, as their `__setstate__`.
"""

import functools
from collections.abc import Callable
from typing import NoReturn

from torch import nn
from torch.optim import Optimizer

from opdeck._migrations.layer_pickles import converted_modules, prepare_for_hooks
from opdeck._utils.pickles import State
from opdeck.inject.fast_paths import add_fast_paths
from opdeck.inject.libraries import LIBRARIES
from opdeck.parallel.runtime.placement import as_local_shards

from . import parallel_47f9230, parallel_bcdf629


def dropped_method(*args: object, **kwargs: object) -> NoReturn:
    """Marks a method that an old release set on the model. `fill_module` removes it."""
    raise RuntimeError("this method of an earlier release is gone: call the model's own")


def fill_module(original: Callable[..., None], module: nn.Module, state: State) -> None:
    original(module, state)
    if not hasattr(module, "_modules"):  # its class fills it in steps
        return
    had_no_graphs = state.get("tie_weights") is dropped_method  # as bcdf629's quantized models
    for name, value in state.items():
        if (value.func if type(value) is functools.partial else value) is dropped_method:
            delattr(module, name)
    if not parallel_bcdf629.convert(module):
        parallel_47f9230.convert(module)
    if had_no_graphs:
        with as_local_shards(module):
            add_fast_paths(module)
    if any(part in converted_modules for part in (module, *module.children())):
        converted_modules.add(module)
        prepare_for_hooks(module)
        for library in LIBRARIES:
            library.after_injection(module)


def fill_optimizer(original: Callable[..., None], optimizer: Optimizer, state: State) -> None:
    """Replaces `Optimizer.__setstate__`, which `load_state_dict` also calls."""
    original(optimizer, state)
    parallel_bcdf629.follow_parameters(optimizer)
