"""The base of the fused blocks.

Each checks on every call that the code it stands for is unchanged and that nothing would notice the
difference, and otherwise runs the module's own code. The modules keep their classes, children and
state dicts.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils.methods import own_method
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import is_library_function
from opdeck.graphs.guards.verdict import Verdict
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.methods import FastPath
from opdeck.inject.obstacles import Library
from opdeck.nn.layers import is_bare_product, is_quantized
from opdeck.parallel.hooks import is_backward_only
from opdeck.quantization.weight import multiply_together

from .verification import TrialCache, Verdicts

_ROWS_IN_PIECE = 128
# For the blocks of copied and unpickled models, which are made one by one.
_verdicts_of_copies = Verdicts()


class _Proof(NamedTuple):
    verdict: Verdict
    guard: Guard  # the verdict's, and on this module too


class FusedBlock(FastPath):
    """`fused` gives None where the module's own code must run."""

    name = "forward"
    fused: Callable[..., Any]

    def __init__(
        self, module: nn.Module, library: Library, verdicts: Verdicts = _verdicts_of_copies
    ) -> None:
        super().__init__(module, library)
        self._verdicts = verdicts
        self._proof: _Proof | None = None

    def applies(self) -> bool:
        module = self.module
        if not any(map(is_quantized, module.modules())):
            return False
        self._first_verdict = self._verdict(module)  # held, so that the first call finds it
        return self._first_verdict.passed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, output = self.module, None
        if is_plain_inference() and self._computes_the_same(module):
            output = self.fused(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs) if output is None else output

    def _computes_the_same(self, module: nn.Module) -> bool:
        proof = self._proof
        if proof is None or not proof.guard.holds(module):
            verdict = self._verdict(module)
            proof = self._proof = _Proof(verdict, Guard(verdict.guard.trace, module, tensors=False))
        return proof.verdict.passed

    def _verdict(self, module: nn.Module) -> Verdict:
        return self._verdicts.of(module, self._fused_for_trial)

    def _fused_for_trial(self, copy: nn.Module) -> Callable[..., Any]:
        block = type(self)(copy, replace(self.library, plain_caches=(TrialCache,)))
        vars(block)["project"] = lambda x, layers: torch.cat([layer(x) for layer in layers], -1)
        return block.fused

    def can_bypass(self, module: nn.Module) -> bool:
        """Whether a call of it would run its class's own code and nothing else."""
        if module._forward_hooks and self.library.has_active_hooks(module):
            return False
        if "forward" in module.__dict__ and own_method(module, "forward") is not None:
            return False
        hooks = module._forward_pre_hooks
        if hooks and not all(map(is_backward_only, hooks.values())):
            return False
        return is_library_function(type(module).forward)

    def project(self, x: Tensor, layers: Sequence[nn.Module]) -> Tensor | None:
        """The layers' outputs side by side from one call, or None if each needs its own."""
        weights, biases = [], []
        for layer in layers:
            if not (is_bare_product(layer) and self.can_bypass(layer)):
                return None
            parameters: dict[str, Any] = layer._parameters  # ten times as fast as attributes
            weights.append(parameters["weight"])
            if (bias := parameters["bias"]) is not None:
                biases.append(bias)
        return multiply_together(x, weights, biases) if len(biases) in (0, len(layers)) else None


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
