"""The base of the fused blocks.

Each checks on every call that the code it stands for is unchanged and that nothing would notice the
difference, and otherwise runs the module's own code. The modules keep their classes, children and
state dicts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.methods import own_method
from opdeck._utils.torch_internals import module_call
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_library_function
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.methods import FastPath
from opdeck.integrations.transformers.obstacles import has_active_hooks
from opdeck.nn.layers import is_bare_product, is_quantized
from opdeck.parallel.hooks import is_backward_only
from opdeck.quantization.products import multiply_together

from .verification import verdict_on

_ROWS_IN_PIECE = 128


class FusedBlock(FastPath):
    """`fused` gives None where the module's own code must run."""

    name = "forward"
    fused: Callable[..., Any]

    def __init__(self, module: nn.Module, *, is_trial: bool = False) -> None:
        super().__init__(module)
        self.project = _project_one_by_one if is_trial else _project_together
        self._guard: Guard | None = None  # the verdict's, and on this module too

    def applies(self) -> bool:
        return any(map(is_quantized, self.module.modules())) and self._verify()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, output = self.module, None
        if is_plain_inference():
            if self._guard is None or not self._guard.holds(module):
                self._verify()
                self._guard = Guard(self._verdict.guard.trace, module, tensors=False)
            if self._verdict.passed:
                output = self.fused(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs) if output is None else output

    def _verify(self) -> bool:
        self._verdict = verdict_on(self.module, lambda twin: type(self)(twin, is_trial=True).fused)
        return self._verdict.passed


def is_unpatched(kind: type[nn.Module]) -> bool:
    return kind.__call__ is module_call and is_library_function(kind.forward)


def can_bypass(module: nn.Module) -> bool:
    """Whether a call of it would run its class's own code and nothing else."""
    if module._forward_hooks and has_active_hooks(module):
        return False
    hooks = module._forward_pre_hooks
    if hooks and not all(map(is_backward_only, hooks.values())):
        return False
    if "forward" in module.__dict__ and own_method(module, "forward") is not None:
        return False  # the first test saves a call, for each layer at each token
    return is_unpatched(type(module))


def _project_together(x: Tensor, layers: Sequence[nn.Module]) -> Tensor | None:
    """The layers' outputs side by side from one call, or None if each needs its own."""
    weights, biases = [], []
    for layer in layers:
        if not (is_bare_product(layer) and can_bypass(layer)):
            return None
        parameters: dict[str, Any] = layer._parameters  # ten times as fast as attributes
        weights.append(parameters["weight"])
        if (bias := parameters["bias"]) is not None:
            biases.append(bias)
    return multiply_together(x, weights, biases) if len(biases) in (0, len(layers)) else None


def _project_one_by_one(x: Tensor, layers: Sequence[nn.Module]) -> Tensor | None:
    return torch.cat([layer(x) for layer in layers], -1)


def in_pieces(block: Callable[[Tensor], Tensor | None], x: Tensor) -> Tensor | None:
    """Runs a feed-forward block on so few rows at a time that its wide values stay in the cache."""
    pieces = x.shape[:-1].numel() // (_ROWS_IN_PIECE * torch.get_num_threads())
    if pieces < 2 or not x.is_cpu:
        return block(x)
    results = []
    for rows in x.flatten(0, -2).tensor_split(pieces):
        if (result := block(rows)) is None:
            return None
        results.append(result)
    return torch.cat(results).unflatten(0, x.shape[:-1])
