"""Gives a model its norms, fused blocks, attention and graphs."""

from torch import nn

from opdeck._utils.objects.methods import own_method, remove_method

from .methods import EXTENSIONS, FastPath, graphs_of
from .norms import swap_torch_norms
from .on_kernels import put_on_kernels


def add_fast_paths(model: nn.Module) -> None:
    """Install the fast paths that a model lacks. It runs last, and reads no weight's values."""
    swap_torch_norms(model)
    for extension in EXTENSIONS:
        extension.add(model)
    put_on_kernels(model)
    for extension in EXTENSIONS:
        extension.complete(model)


def drop_quantized_paths(model: nn.Module) -> None:
    """Remove what only a quantized model has. The norms, attention and `generate` stay."""
    for module in model.modules():
        for graphs in graphs_of(module):
            graphs.clear()
        if isinstance(own_method(module, "forward"), FastPath):
            remove_method(module, "forward")


def execution_path(model: nn.Module) -> str:
    """Say how the latest `generate`, or an encoder's latest forward pass, ran.

    If it did not run on graphs, the text gives the reason. It is meant for people, and its wording
    may change.
    """
    paths = (graphs.path for module in model.modules() for graphs in graphs_of(module))
    return next(paths, f"transformers' own code, since {type(model).__name__} gets no graphs")
