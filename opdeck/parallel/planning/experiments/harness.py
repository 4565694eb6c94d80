"""One module of a trial, run on random values, with some layers' outputs given from outside."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils.module_copies import shallow_copy
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import tree_map_only
from opdeck.parallel.planning.modules import owner_of

from .trial import Trial

_MOST_VALUES = 1 << 22  # in the parameters that a rig makes up


class Run(NamedTuple):
    output: Any
    inputs: dict[str, list[Tensor]]  # that each replaced layer received


class Rig:
    """`outputs` has what each replaced layer gives. These, `parameters` and the `learned`
    arguments, which in the model depend on its parameters, are leaves for autograd."""

    def __init__(self, trial: Trial, module: nn.Module, replaced: Iterable[str]) -> None:
        self._twin = trial.twins[module]
        self.learned: list[Tensor] = []
        self.arguments = self._randomized(trial.calls[module][0][:2], self.learned)
        self.outputs = {
            name: self._randomized(trial.calls[module.get_submodule(name)][0].output, [])
            for name in replaced
        }
        inside = tuple(f"{name}." for name in self.outputs)
        others = {n: p for n, p in module.named_parameters() if not n.startswith(inside)}
        if sum(parameter.numel() for parameter in others.values()) > _MOST_VALUES:
            raise ValueError("it holds too much besides its linear layers")
        self.parameters = {name: _random(parameter) for name, parameter in others.items()}

    def run(
        self,
        outputs: Mapping[str, Any] | None = None,
        attributes: Mapping[str, Any] | None = None,
        arguments: Any = None,
        prepare: Callable[[nn.Module], object] | None = None,
    ) -> Run:
        """`outputs` and `attributes`, which may be parameters, take the place of the rig's own."""
        twin, inputs = shallow_copy(self._twin), {name: [] for name in self.outputs}  # type: ignore[var-annotated]
        for name, output in {**self.outputs, **(outputs or {})}.items():
            twin.get_submodule(name).forward = partial(_give, output, inputs[name])
        for part in twin.modules():
            part._buffers = {
                n: b if b is None else _in_float32(b) for n, b in part._buffers.items()
            }
            part._parameters = {
                n: p if p is None else _blank(p) for n, p in part._parameters.items()
            }
        for path, value in {**self.parameters, **(attributes or {})}.items():
            owner, name = owner_of(twin, path)
            (owner._parameters if name in owner._parameters else vars(owner))[name] = value
        if prepare:
            prepare(twin)
        args, kwargs = copied(self.arguments if arguments is None else arguments)
        return Run(twin.forward(*args, **kwargs), inputs)

    @staticmethod
    def _randomized(values: Any, leaves: list[Tensor]) -> Any:
        def made_up(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return _in_float32(tensor)
            leaves.append(_random(tensor))
            return leaves[-1]

        return tree_map_only(Tensor, made_up, values)


def copied(values: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, values)


def depends(results: Any, leaves: Any) -> bool:
    results = [tensor.sum() for tensor in tensors_in(results) if tensor.requires_grad]
    leaves = [tensor for tensor in tensors_in(leaves) if tensor.requires_grad]
    if not (results and leaves):
        return False
    found = torch.autograd.grad(results, leaves, retain_graph=True, allow_unused=True)
    return any(gradient is not None for gradient in found)


def first_tensor(values: Any) -> Tensor:
    return tensors_in(values)[0]


def assert_same(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(tensors_in(actual), tensors_in(expected), rtol=1e-4, atol=1e-4)


def _give(output: Any, inputs: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    inputs += copied(tensors_in((args, kwargs)))
    return copied(output)


def _random(like: Tensor) -> Tensor:
    return torch.randn(like.shape, dtype=torch.float32, requires_grad=True)


def _in_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor


def _blank(parameter: Tensor) -> Any:
    return torch.zeros((), dtype=torch.float32).expand(parameter.shape)
