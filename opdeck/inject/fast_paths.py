"""Gives a model its norms, fused blocks, attention and graphs."""

from torch import nn

from opdeck._utils.objects.methods import own_method, remove_method

from .methods import EXTENSIONS, FastPath, graphs_of
from .norms import swap_torch_norms
from .on_kernels import put_on_kernels


def add_fast_paths(model: nn.Module) -> None:
    """It follows sharding and quantizing, needs no weights, and leaves what a module has."""
    swap_torch_norms(model)
    for extension in EXTENSIONS:
        extension.add(model)
    put_on_kernels(model)
    for extension in EXTENSIONS:
        extension.complete(model)


def drop_quantized_paths(model: nn.Module) -> None:
    """For a model that has gone back to float. It keeps its norms, attention and `generate`."""
    for module in model.modules():
        for graphs in graphs_of(module):
            graphs.clear()
        if isinstance(own_method(module, "forward"), FastPath):
            remove_method(module, "forward")


def execution_path(model: nn.Module) -> str:
    """How the latest `generate`, or an encoder's latest pass, ran and why."""
    paths = (graphs.path for module in model.modules() for graphs in graphs_of(module))
    return next(paths, f"transformers' own code, since {type(model).__name__} gets no graphs")
