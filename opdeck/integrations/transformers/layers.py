"""transformers' layers whose weights do not go through `F.linear`: `Conv1D`, experts and tables."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from opdeck._utils.objects.module_copies import shallow_copy
from opdeck._utils.tensors import Randn, are_close, seeded_randn
from opdeck.graphs.guards.check import GuardedCheck
from opdeck.graphs.guards.trace import is_library_function, trust
from opdeck.nn.libraries import ForeignLayer, LibraryLayers

from .experts.quantized import QuantizedExperts, with_small_stacks

trust("transformers")

_CONV1D = ForeignLayer(("weight",), is_transposed=True)
_BATCHED_EXPERTS = ForeignLayer(("gate_up_proj", "down_proj"), True, QuantizedExperts)
# `ExpertsInterface` sets these, and with them says what the module computes.
_EXPERTS_SETTINGS = {"has_gate", "has_bias", "is_transposed"}

_Trial = Callable[[nn.Module, Randn], bool]
_passed: dict[object, bool] = {}  # by the class's `forward`


class _Layers(LibraryLayers):
    def describe(self, module: nn.Module) -> ForeignLayer | None:
        if not type(module).__module__.startswith("transformers."):
            return None
        if type(module).__name__ == "Conv1D":
            return _CONV1D
        if _has_experts_interface(module):
            up = "gate_up_proj" if module.has_gate else "up_proj"
            return ForeignLayer((up, "down_proj"), bool(module.is_transposed), QuantizedExperts)
        stacks = tuple(n for n, p in module._parameters.items() if p is not None and p.dim() == 3)
        if stacks == _BATCHED_EXPERTS.matrices and _passes(_is_batched_experts, module):
            return _BATCHED_EXPERTS
        if stacks == ("weight",) and _passes(_is_counted_experts, module):
            return ForeignLayer(stacks, False, type(module))  # its own code reaches our kernels
        return None

    def token_tables(self, module: nn.Module) -> list[nn.Embedding]:
        return per_layer_embeddings(module)


def per_layer_embeddings(model: nn.Module) -> list[nn.Embedding]:
    """Gemma 3n's and Gemma 4's, which may hold half of the weights."""
    with contextlib.suppress(AttributeError):
        return [model.get_per_layer_input_embeddings()]  # type: ignore[operator]
    return []


def _has_experts_interface(module: nn.Module) -> bool:
    return (
        all(hasattr(module, name) for name in _EXPERTS_SETTINGS)
        and hasattr(type(module).forward, "__wrapped__")
        and not getattr(module, "_is_expert_parallel", False)
    )


def _passes(trial: _Trial, module: nn.Module) -> bool:
    """Whether the class's own code passes the trial. All modules of a class share the result."""
    forward = type(module).forward
    if not is_library_function(forward):
        return False
    if forward not in _passed:
        _passed[forward] = GuardedCheck(lambda _: trial(module, seeded_randn())).passed
    return _passed[forward]


def _is_batched_experts(module: nn.Module, random: Randn) -> bool:
    """Whether each of its gated experts takes an equal run of the rows, as Llama 4's do."""
    count, width = len(module.get_parameter("down_proj")), getattr(module, "hidden_size", 0)
    probe = with_small_stacks(module, random, count, width)
    stacks = {name: nn.Parameter(stack.mT) for name, stack in probe.named_parameters(recurse=False)}
    probe._parameters.update(stacks)
    probe.act_fn = activation = nn.Tanh()
    x = torch.stack([scale * random(count, width) for scale in (0.01, 1, 30)], 1)
    gate, value = (x @ stacks["gate_up_proj"]).chunk(2, -1)
    expected = (activation(gate) * value) @ stacks["down_proj"]
    return are_close([type(probe).forward(probe, x.flatten(0, 1))], [expected.flatten(0, 1)])


def _is_counted_experts(module: nn.Module, random: Randn) -> bool:
    """Whether it takes sorted rows and each matrix's count of them, as JetMoE's layers do."""
    probe, count = shallow_copy(module), len(module.get_parameter("weight"))
    probe._parameters["weight"] = stack = nn.Parameter(random(count, 3, 5))
    x = random(count, 2, 5)
    actual = type(probe).forward(probe, x.flatten(0, 1), [2] * count)
    return are_close([actual], [(x @ stack.mT).flatten(0, 1)])


extension = _Layers()
