"""Replaces torch's norms and a library's plain RMS norms with opdeck's classes.

Unlike a fast path, a class also serves training and `torch.compile`. `norm_trials` handles all
other norms.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from opdeck._utils.errors import is_interruption
from opdeck._utils.objects.methods import has_own_forward
from opdeck._utils.objects.module_copies import shallow_copy, structure_key
from opdeck._utils.tensors import seeded_randn
from opdeck.graphs.guards.trace import is_library_function
from opdeck.nn import LayerNorm, RMSNorm
from opdeck.nn.libraries import set_class
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.norm import NormBuilder, reference
from opdeck.ops.norm.functions import fastest_norm

from .methods import pickled_as

_TORCH_NORMS: dict[type, type[nn.Module]] = {nn.LayerNorm: LayerNorm, nn.RMSNorm: RMSNorm}

# Families differ in the dtype that they return when the input's and the weight's differ.
_RESULT_TYPES: dict[str, Callable[[torch.dtype, torch.dtype], torch.dtype]] = {
    "input": lambda x, weight: x,
    "weight": lambda x, weight: weight,
    "wider": torch.promote_types,
}
_Settings = tuple[float, str]  # an epsilon, and the name of a result type


class SwappedRMSNorm(RMSNorm):
    """Takes the place of a library's own RMS norm, and keeps its attributes."""

    eps: float
    result_type: str
    stock_class: type[nn.Module]

    @property
    def epsilon(self) -> float:
        """Read from the original class's attribute, so that changing that takes effect."""
        return self.__dict__.get("variance_epsilon", self.eps)

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not (is_compiling() or is_library_function(self.stock_class.forward)):
            return self.stock_class.forward(self, hidden_states)
        # Without a backward kernel, the module's own code trains fastest.
        device_type = "cpu" if hidden_states.is_cpu else hidden_states.device.type
        if torch.is_grad_enabled() and not has_kernel(NormBuilder, "norm_backward", device_type):
            return self.stock_class.forward(self, hidden_states)
        weight = self.weight
        if hidden_states.dtype is weight.dtype:
            return fastest_norm(hidden_states, weight, None, self.epsilon, True)
        wide = hidden_states.to(torch.promote_types(hidden_states.dtype, weight.dtype))
        result = _RESULT_TYPES[self.result_type](hidden_states.dtype, weight.dtype)
        return fastest_norm(wide, weight, None, self.epsilon, True).to(result)

    def __reduce__(self) -> tuple[object, ...]:
        return *pickled_as("norm", self.stock_class), self.__getstate__()


def swap_torch_norms(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) in _TORCH_NORMS and not has_own_forward(module):
            set_class(module, _TORCH_NORMS[type(module)])


def swap_rms_norms(modules: Iterable[nn.Module]) -> None:
    """Swaps those among a library's modules that prove to be RMS norms."""
    by_structure: dict[Hashable, _Settings | None] = {}
    for module in filter(_may_be_rms_norm, modules):
        if (key := structure_key(module)) not in by_structure:
            by_structure[key] = _as_rms_norm(module)
        if settings := by_structure[key]:
            norm, stock_class = cast(SwappedRMSNorm, module), type(module)
            set_class(norm, SwappedRMSNorm)
            norm.stock_class, norm.eps, norm.result_type = stock_class, *settings
            norm.normalized_shape, norm.elementwise_affine = tuple(norm.weight.shape), True


def _may_be_rms_norm(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind.__name__.endswith(("RMSNorm", "LayerNorm"))
        and not has_own_forward(module)
        and is_library_function(kind.forward)
        and list(module._parameters) == ["weight"]
        and type(module.weight) is nn.Parameter
        and module.weight.dim() == 1
        and not (module._modules or module._buffers)
        and len(inspect.signature(module.forward).parameters) == 1
    )


def _as_rms_norm(module: nn.Module) -> _Settings | None:
    """The settings that make an RMSNorm compute the same, or None.

    The name proves nothing: Gemma's scales by `1 + weight`, Cohere's subtracts the mean, and
    others work on groups or on another dimension. So a copy is run on inputs that tell them apart.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float):
        return None
    width = len(module.get_parameter("weight"))
    random = seeded_randn()

    def run(x: Tensor, weight: Tensor) -> Tensor:
        copy = shallow_copy(module)
        copy._parameters = {"weight": nn.Parameter(weight)}
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return copy.forward(x)

    weight = random(width)
    try:
        for leading, scale in (((3,), 1.0), ((2, 3), eps**0.5), ((2, 3, 2), 1e4)):
            x = (random(*leading, width) + 1) * scale
            expected = reference.norm(x, weight, None, eps, True)
            torch.testing.assert_close(run(x, weight), expected, rtol=1e-5, atol=1e-6)
        mixes = [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
        seen = [run(x.to(first), weight.to(second)).dtype for first, second in mixes]
    except Exception as error:
        if is_interruption(error):
            raise
        return None  # whatever it computes, it is not this
    for name, rule in _RESULT_TYPES.items():
        if seen == [rule(*mix) for mix in mixes]:
            return eps, name
    return None
