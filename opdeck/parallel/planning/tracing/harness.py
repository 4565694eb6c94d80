"""Runs one module of a trace on random values, with stubs in the place of some layers."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from opdeck._utils.objects.module_copies import shallow_copy
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import tree_map_only
from opdeck.parallel.planning.modules import memoryless_zeros, owner_of

from .trace import Arguments, Trace

_MAX_VALUES = 1 << 22  # in the parameters that a harness makes up

_Tree = TypeVar("_Tree")  # tensors, in any nesting


class Run(NamedTuple):
    output: object
    inputs: dict[str, list[Tensor]]  # that each stub received


class Harness:
    """Runs copies of one module. `outputs` holds what each stub returns.

    The autograd leaves are `outputs`, `parameters`, and `learned`: the arguments that depend on
    parameters in the real model.
    """

    def __init__(self, trace: Trace, module: nn.Module, stubbed: Iterable[str]) -> None:
        self._meta_copy, call = trace.meta_copies[module], trace.calls[module][0]
        self.learned: list[Tensor] = []
        self.arguments: Arguments = _randomized((call.args, call.kwargs), self.learned)
        self.outputs: dict[str, Any] = {
            name: _randomized(trace.calls[module.get_submodule(name)][0].output, [])
            for name in stubbed
        }
        inside = tuple(f"{name}." for name in self.outputs)
        others = {n: p for n, p in module.named_parameters() if not n.startswith(inside)}
        if sum(parameter.numel() for parameter in others.values()) > _MAX_VALUES:
            raise ValueError("it holds too much besides its linear layers")
        self.parameters = {name: _random(parameter) for name, parameter in others.items()}

    def run(
        self,
        outputs: Mapping[str, object] | None = None,
        attributes: Mapping[str, int | Tensor] | None = None,
        arguments: Arguments | None = None,
        prepare: Callable[[nn.Module], object] | None = None,
    ) -> Run:
        """Runs a fresh copy. `outputs` and `attributes`, which may be parameters, override."""
        copy = shallow_copy(self._meta_copy)
        inputs: dict[str, list[Tensor]] = {name: [] for name in self.outputs}
        for name, output in {**self.outputs, **(outputs or {})}.items():
            copy.get_submodule(name).forward = partial(_stub, output, inputs[name])
        zeros = partial(memoryless_zeros, dtype=torch.float32)
        for part in copy.modules():
            part._buffers = tree_map_only(Tensor, _in_float32, part._buffers)
            part._parameters = tree_map_only(Tensor, zeros, part._parameters)
        for path, value in {**self.parameters, **(attributes or {})}.items():
            owner, name = owner_of(copy, path)
            table = owner._parameters if name in owner._parameters else vars(owner)
            table[name] = value
        if prepare:
            prepare(copy)
        args, kwargs = _cloned(self.arguments if arguments is None else arguments)
        return Run(copy.forward(*args, **kwargs), inputs)


def depends_on(results: object, leaves: object) -> bool:
    """Whether any tensor in `results` was computed from one in `leaves`."""
    outputs = [tensor.sum() for tensor in tensors_in(results) if tensor.requires_grad]
    inputs = [tensor for tensor in tensors_in(leaves) if tensor.requires_grad]
    if not (outputs and inputs):
        return False
    found = torch.autograd.grad(outputs, inputs, retain_graph=True, allow_unused=True)
    return any(gradient is not None for gradient in found)


def first_tensor(values: object) -> Tensor:
    return tensors_in(values)[0]


def assert_same(actual: object, expected: object) -> None:
    torch.testing.assert_close(tensors_in(actual), tensors_in(expected), rtol=1e-4, atol=1e-4)


def _randomized(values: _Tree, leaves: list[Tensor]) -> _Tree:
    """Tensors with gradients become new random leaves. Masks and positions keep their values."""

    def made_up(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return _in_float32(tensor)
        leaves.append(_random(tensor))
        return leaves[-1]

    return tree_map_only(Tensor, made_up, values)


def _cloned(values: _Tree) -> _Tree:
    return tree_map_only(Tensor, torch.clone, values)


def _stub(output: _Tree, inputs: list[Tensor], *args: object, **kwargs: object) -> _Tree:
    inputs += _cloned(tensors_in((args, kwargs)))
    return _cloned(output)


def _random(like: Tensor) -> Tensor:
    return torch.randn(like.shape, dtype=torch.float32, requires_grad=True)


def _in_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor
